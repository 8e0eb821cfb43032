#include "report/patch.h"

#include <algorithm>
#include <fstream>
#include <iomanip>

#include "finding/wording.h"
#include "graph/statement.h"
#include "report/escape.h"
#include "report/formats.h"
#include "trace/hash.h"

namespace nanhunt {
namespace {

constexpr uintmax_t kLargestSource = 1 << 24;

// Lines keep their line ends.
std::vector<std::string> lines_with_ends(const std::string& text) {
  std::vector<std::string> lines;
  for (size_t begin = 0; begin < text.size();) {
    const size_t end = std::min(text.find('\n', begin), text.size() - 1) + 1;
    lines.push_back(text.substr(begin, end - begin));
    begin = end;
  }
  return lines;
}

// The changed lines of a statement, and the line after them unless the file ends.
struct Hunk {
  std::vector<std::string> removed;
  std::vector<std::string> added;
  std::optional<std::string> context;
};

// By file, and by the first line that they remove.
using Hunks = std::map<std::string, std::map<int64_t, Hunk>>;

// As in SARIF. A file outside the repository goes by its whole path.
std::string path_in_patch(const Frame& frame, const SourceRoot& sources) {
  return std::filesystem::path(sources.shown(frame)).lexically_normal().relative_path().string();
}

std::pair<int64_t, Hunk> hunk_of(const SourceEdit& edit) {
  const Statement& statement = *edit.frame.statement;
  Hunk hunk{lines_with_ends(statement.text), lines_with_ends(edit.text), std::nullopt};
  const auto [old_line, new_line] = std::ranges::mismatch(hunk.removed, hunk.added);
  const int64_t line = statement.line + (old_line - hunk.removed.begin());
  hunk.removed.erase(hunk.removed.begin(), old_line);
  hunk.added.erase(hunk.added.begin(), new_line);
  while (hunk.removed.size() > 1 && !hunk.added.empty() &&
         hunk.removed.back() == hunk.added.back()) {
    hunk.context = hunk.removed.back();
    hunk.removed.pop_back();
    hunk.added.pop_back();
  }
  return {line, std::move(hunk)};
}

// Gives false, and adds nothing, if one of the edits changes a line that another changes otherwise.
bool add_hunks(const std::vector<SourceEdit>& edits, const SourceRoot& sources, Hunks& hunks) {
  Hunks more = hunks;
  for (const SourceEdit& edit : edits) {
    auto [line, hunk] = hunk_of(edit);
    std::map<int64_t, Hunk>& in_file = more[path_in_patch(edit.frame, sources)];
    for (const auto& [other_line, other] : in_file) {
      const bool overlaps = line < other_line + std::ssize(other.removed) &&
                            other_line < line + std::ssize(hunk.removed);
      if (overlaps && (line != other_line || hunk.added != other.added)) {
        return false;
      }
    }
    in_file[line] = std::move(hunk);
  }
  hunks = std::move(more);
  return true;
}

std::string marked_line(char mark, const std::string& line) {
  return cat(mark, line, line.ends_with('\n') ? "" : "\n\\ No newline at end of file\n");
}

std::string unified_diff(const Hunks& hunks) {
  std::string diff;
  for (const auto& [path, in_file] : hunks) {
    // Without the tab, `patch` takes a name to end at its first space.
    const char* end = path.find(' ') == std::string::npos ? "\n" : "\t\n";
    diff += cat("--- a/", path, end, "+++ b/", path, end);
    int64_t growth = 0;
    for (auto next = in_file.begin(); next != in_file.end();) {
      const int64_t first = next->first;
      std::string lines;
      int64_t before = 0;
      int64_t after = 0;
      std::optional<std::string> context;
      // Where one change's context is the next change, they make one hunk.
      do {
        const Hunk& hunk = next->second;
        for (const std::string& line : hunk.removed) {
          lines += marked_line('-', line);
        }
        for (const std::string& line : hunk.added) {
          lines += marked_line('+', line);
        }
        before += std::ssize(hunk.removed);
        after += std::ssize(hunk.added);
        context = hunk.context;
      } while (++next != in_file.end() && next->first == first + before);
      const int more = context ? 1 : 0;
      diff += cat("@@ -", first, ",", before + more, " +", first + growth, ",", after + more,
                  " @@\n", lines, context ? marked_line(' ', *context) : "");
      growth += after - before;
    }
  }
  return diff;
}

// A diff cannot escape anything, and what it holds may be printed to a terminal.
bool has_control_characters(const std::string& text, std::string_view allowed) {
  std::string rest = text;
  std::erase_if(rest, [&](char letter) { return allowed.find(letter) != std::string::npos; });
  return printable(rest) != rest || rest.find_first_of("\t\r\n") != std::string::npos;
}

// A file that is not there may well be so where the patch is applied.
bool has_changed(const Frame& frame, const SourceRoot& sources) {
  const std::optional<std::string> relative = sources.relative(frame);
  const std::filesystem::path path =
      relative ? sources.folder() / *relative : std::filesystem::path(frame.file);
  std::error_code error;
  if (!std::filesystem::exists(path, error)) {
    return false;
  }
  if (std::filesystem::file_size(path, error) > kLargestSource) {
    return true;
  }
  std::ifstream file(path, std::ios::binary);
  const std::string bytes(std::istreambuf_iterator<char>(file), {});
  const uint64_t hash = hash_bytes(bytes.data(), bytes.size());
  return cat(std::hex, std::setw(16), std::setfill('0'), hash) != frame.statement->file_hash;
}

// Why the edit cannot be offered; empty if it can.
std::string obstacle_to(const SourceEdit& edit, const SourceRoot& sources) {
  const std::string path = path_in_patch(edit.frame, sources);
  if (has_control_characters(path, "") || path.starts_with("..") ||
      has_control_characters(edit.frame.statement->text + edit.text, "\t\r\n\f")) {
    return "the name or the lines of its file hold control characters";
  }
  return has_changed(edit.frame, sources)
             ? sources.shown(edit.frame) + " has changed since the step was recorded"
             : "";
}

}  // namespace

void add_patches(Report& report, const SourceRoot& sources) {
  for (Finding& finding : report.findings) {
    Fix& fix = finding.fix;
    bool is_offered = fix.verified.holds == true;
    for (const SourceEdit& edit : fix.edits) {
      if (const std::string obstacle = is_offered ? obstacle_to(edit, sources) : "";
          !obstacle.empty()) {
        report.notes.push_back("the fix has no patch: " + obstacle);
        is_offered = false;
      }
    }
    if (Hunks hunks; is_offered && add_hunks(fix.edits, sources, hunks)) {
      fix.patch = unified_diff(hunks);
    } else {
      fix.edits.clear();
    }
  }
}

Replacement replacement_of(const SourceEdit& edit) {
  const std::string& old_text = edit.frame.statement->text;
  const auto is_inside_character = [&](size_t at) {
    return at < old_text.size() && (static_cast<unsigned char>(old_text[at]) & 0xC0) == 0x80;
  };
  size_t begin = std::ranges::mismatch(old_text, edit.text).in1 - old_text.begin();
  while (begin > 0 && is_inside_character(begin)) {
    --begin;
  }
  size_t same = 0;
  while (begin + same < std::min(old_text.size(), edit.text.size()) &&
         old_text.rbegin()[same] == edit.text.rbegin()[same]) {
    ++same;
  }
  while (same > 0 && is_inside_character(old_text.size() - same)) {
    --same;
  }
  const auto line_and_column = [&](size_t at) {
    const std::string before = old_text.substr(0, at);
    return std::pair<int64_t, int64_t>(
        edit.frame.statement->line + std::ranges::count(before, '\n'),
        count_characters(before.substr(before.rfind('\n') + 1)) + 1);
  };
  const auto [line, column] = line_and_column(begin);
  const auto [end_line, end_column] = line_and_column(old_text.size() - same);
  return {line, column, end_line, end_column,
          edit.text.substr(begin, edit.text.size() - same - begin)};
}

void write_patch(std::ostream& out, const Report& report, const ReportContext& context) {
  Hunks hunks;
  for (size_t index = 0; index < report.findings.size(); ++index) {
    // Both `git apply` and `patch` pass over text that comes before a diff.
    if (!add_hunks(report.findings[index].fix.edits, context.sources, hunks)) {
      out << "The fix of finding " << index + 1
          << " is left out, since it changes a line that an earlier fix changes.\n";
    }
  }
  out << unified_diff(hunks);
}

}  // namespace nanhunt
