// Turns two readings of this node's activity into one report of `xrcctl top`.
#ifndef XRCCTL_TOP_REPORT_H_
#define XRCCTL_TOP_REPORT_H_

#include "xrcctl/reports.pb.h"
#include "xrcm/v1/admin.pb.h"

namespace xrcm::ctl {

// `after` was read `seconds` later than `before`. The report has neither its node nor its time.
TopReport CompareActivity(const v1::ListActivityReply& before, const v1::ListActivityReply& after,
                          double seconds);

}  // namespace xrcm::ctl

#endif  // XRCCTL_TOP_REPORT_H_
