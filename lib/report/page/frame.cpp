#include "report/page/frame.h"

#include "report/escape.h"
#include "tensor/error.h"

namespace nanhunt {
namespace {

#include "page_assets.inc"

// Two hex digits are a byte, so three are two digits of base 64.
std::string base64_of_sha256(std::string_view hex) {
  constexpr std::string_view kDigits =
      "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
  const std::string padded = std::string(hex) + "00";
  std::string text;
  for (size_t at = 0; at < padded.size(); at += 3) {
    const size_t bits = std::stoul(padded.substr(at, 3), nullptr, 16);
    text += {kDigits[bits / 64], kDigits[bits % 64]};
  }
  text.back() = '=';
  return text;
}

}  // namespace

std::string element(const char* tag, const char* style, std::string_view text) {
  const std::string attribute = *style == '\0' ? "" : cat(" class=\"", style, "\"");
  return cat("<", tag, attribute, ">", markup_text(text), "</", tag, ">");
}

void write_page_start(std::ostream& out, const std::string& title) {
  out << "<!DOCTYPE html>\n<html lang=\"en\">\n<head>\n<meta charset=\"utf-8\">\n"
      << "<meta name=\"viewport\" content=\"width=device-width, initial-scale=1\">\n"
      << "<meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; "
      << "style-src 'unsafe-inline'; script-src 'sha256-" << base64_of_sha256(kScriptSha256)
      << "'\">\n"
      << element("title", "", "nanhunt: " + title) << "\n<style>\n"
      << kStyle << "</style>\n</head>\n<body>\n";
}

void write_header(std::ostream& out, const std::string& job, const std::string& verdict,
                  const std::string& conclusion) {
  out << "<header>" << element("h1", "", job) << "<span class=\"verdict " << verdict << "\">"
      << verdict << "</span>" << element("span", "", conclusion) << "</header>\n<main>\n";
}

void write_excerpt(std::ostream& out, const SourceExcerpt& excerpt, const SourceRoot& sources) {
  constexpr std::array<std::string_view, 3> kStyles = {"primary", "origin", "related"};
  const Frame& frame = excerpt.frame;
  const std::string_view code = frame.code;
  const auto [begin, end] = call_span(frame);
  const size_t indent = std::min(code.size() - bare_code(frame).size(), begin);
  out << "<div class=\"excerpt " << name_in(kStyles, excerpt.role) << "\">"
      << element("div", "place", file_and_line(frame, sources)) << "<pre>"
      << markup_text(code.substr(indent, begin - indent))
      << element("mark", "", code.substr(begin, end - begin)) << markup_text(code.substr(end))
      << "</pre>" << element("div", "label", excerpt.label) << "</div>\n";
}

void write_page_end(std::ostream& out, const std::string& version, const std::string& data) {
  if (!data.empty()) {
    out << "<noscript><p>Parts of this page need JavaScript.</p></noscript>\n";
  }
  out << "</main>\n" << element("footer", "muted", "nanhunt " + version) << '\n';
  if (!data.empty()) {
    out << "<script type=\"application/json\" id=\"data\">" << data << "</script>\n"
        << "<script>" << kScript << "</script>\n";
  }
  out << "</body>\n</html>\n";
}

}  // namespace nanhunt
