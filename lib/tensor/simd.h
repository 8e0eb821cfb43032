// Run-time choice of the instruction set.
#pragma once

// Compiles a function, and all that it calls, once for each level of x86-64.
#if defined(__x86_64__) && defined(__linux__) && !defined(__clang__) && \
    !defined(NANHUNT_PORTABLE) && __GNUC__ >= 12
#define NANHUNT_SIMD \
  __attribute__((flatten, target_clones("default", "arch=x86-64-v3", "arch=x86-64-v4")))
#else
#define NANHUNT_SIMD
#endif
