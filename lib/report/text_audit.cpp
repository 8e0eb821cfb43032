#include "report/sentences.h"
#include "report/text.h"

namespace nanhunt {

void write_audit_text(Terminal& out, const Report& report) {
  for (const Finding& finding : report.findings) {
    write_text(out, finding);
    out.line();
  }
  write_remarks(out, report);
  out.put(name_in(kVerdictNames, report.verdict),
          report.verdict == Verdict::Clean ? Tone::Good : Tone::Bad)
      .line(": " + conclusion_of(report));
}

}  // namespace nanhunt
