# Gathers the HTML page's style and scripts into C++ constants, so that the command needs no files.
function(gather_page_assets output)
  set(folder ${PROJECT_SOURCE_DIR}/lib/report/page)
  file(READ ${folder}/page.css style)
  set(script "")
  foreach(name common.js plots.js history.js op_table.js diff.js)
    file(READ ${folder}/${name} text)
    string(APPEND script "${text}")
    set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${folder}/${name})
  endforeach()
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${folder}/page.css)

  # The page allows the one script with this hash, and no other.
  string(SHA256 hash "${script}")
  file(WRITE ${output}.new
       "constexpr std::string_view kStyle = R\"asset(${style})asset\";\n"
       "constexpr std::string_view kScript = R\"asset(${script})asset\";\n"
       "constexpr std::string_view kScriptSha256 = \"${hash}\";\n")
  file(COPY_FILE ${output}.new ${output} ONLY_IF_DIFFERENT)
endfunction()
