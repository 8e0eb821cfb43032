#include "report/page/page_data.h"

#include <iomanip>

#include "finding/profile.h"
#include "finding/wording.h"
#include "report/json_history.h"

namespace nanhunt {
namespace {

// More digits would only make the page larger.
Json rounded(double value) {
  const double shown = std::strtod(cat(std::setprecision(4), value).c_str(), nullptr);
  return json_number(std::isfinite(shown) ? shown : value);
}

Json map_of(const std::shared_ptr<const ElementMap>& map) {
  if (!map) {
    return nullptr;
  }
  return {
      {"shape", map->shape}, {"height", map->height}, {"width", map->width}, {"cells", map->cells}};
}

// In columns, since there may be a million ops. Few hold NaN or Inf, so those are listed apart.
Json ops_of(const StepProfile& profile) {
  Json sites = Json::array();
  Json types = Json::array();
  Json largest = Json::array();
  Json bad_ops = Json::array();
  Json bad_counts = Json::array();
  for (const ProfiledOp& op : profile.ops) {
    if (op.counts && op.counts->bad() > 0) {
      bad_ops.push_back(sites.size());
      bad_counts.push_back(to_string(*op.counts));
    }
    sites.push_back(op.site);
    types.push_back(op.type);
    const bool measured =
        op.counts && op.counts->max_abs >= 0 && is_inexact(profile.types[op.type].dtype);
    largest.push_back(measured ? rounded(op.counts->max_abs) : Json());
  }
  return {{"site", sites},
          {"type", types},
          {"largest", largest},
          {"bad", bad_ops},
          {"counts", bad_counts}};
}

}  // namespace

std::string page_data(const Report& report) {
  const StepProfile none;
  const StepProfile& profile = report.profile ? *report.profile : none;
  Json data = {
      {"ops", ops_of(profile)},
      {"sites", Json::array()},
      {"types", Json::array()},
      {"births", Json::array()},
      {"maps", Json::array()},
      {"runs", report.history ? Json::array({history_json(*report.history)}) : Json::array()}};
  for (const OpSummary& site : profile.sites) {
    data["sites"].push_back(
        {{"name", printable(site.name)},
         {"phase", name_in(kPhaseNames, site.phase)},
         {"scope", printable(site.scope)},
         {"place", site.location ? printable(short_location(*site.location)) : ""}});
  }
  for (const TensorType& type : profile.types) {
    data["types"].push_back({{"text", to_string(type)},
                             {"dtype", info(type.dtype).name},
                             {"limit", info(type.dtype).largest}});
  }
  for (const Finding& finding : report.findings) {
    if (finding.op && finding.trace == report.trace) {
      data["births"].push_back(finding.op->index);
    }
    data["maps"].push_back(map_of(finding.bad_elements));
  }
  return dump_json(data, -1);
}

}  // namespace nanhunt
