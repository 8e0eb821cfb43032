#include <doctest/doctest.h>

#include <fstream>
#include <set>

#include "harness.h"
#include "tensor/error.h"

namespace nanhunt::testing {

TEST_CASE("element primitives agree with the reference") {
  check_cases(element_cases());
}

TEST_CASE("moves agree with the reference") {
  check_cases(move_cases());
}

TEST_CASE("primitives along axes agree with the reference") {
  check_cases(axes_cases());
}

TEST_CASE("products agree with the reference") {
  check_cases(product_cases());
}

TEST_CASE("matrix primitives agree with the reference") {
  check_cases(matrix_cases());
}

TEST_CASE("sequence primitives agree with the reference") {
  check_cases(sequence_cases());
}

TEST_CASE("every primitive has a case and a row in the manual") {
  std::set<Primitive> tested;
  for (const auto cases :
       {element_cases, move_cases, axes_cases, product_cases, matrix_cases, sequence_cases}) {
    for (const Case& each : cases()) {
      tested.insert(each.node.primitive);
    }
  }
  std::string first_columns;
  std::ifstream manual("docs/primitives.md");
  for (std::string line; std::getline(manual, line);) {
    if (line.starts_with('|')) {
      first_columns += line.substr(0, line.find('|', 1));
    }
  }
  for (const PrimitiveInfo& row : all_primitives()) {
    INFO(std::string(row.name));
    CHECK(tested.contains(row.primitive));
    CHECK(first_columns.find(cat('`', row.name, '`')) != std::string::npos);
  }
}

}  // namespace nanhunt::testing
