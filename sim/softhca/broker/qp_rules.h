// Which changes of a QP Linux and mlx5 accept: the state table and the checks on each attribute.

#ifndef SIM_SOFTHCA_BROKER_QP_RULES_H_
#define SIM_SOFTHCA_BROKER_QP_RULES_H_

#include <infiniband/verbs.h>

#include "sim/softhca/common/layout.h"

namespace softhca {

// Linux silently drops the bits that mean nothing to an XRC QP, so RC's masks work for both ends.
int EffectiveMask(ibv_qp_type type, int mask);

// Gives 0 or the errno of ibv_modify_qp. ETIMEDOUT is RoCE's failed neighbour look-up.
int CheckModify(FabricRecord& fabric, const DeviceRecord& device, const QpRecord& qp,
                const ibv_qp_attr& attr, int mask);

// Copies the attributes that `mask` names, but for the state and rq_psn.
void CopyAttributes(const ibv_qp_attr& from, int mask, ibv_qp_attr& to);

}  // namespace softhca

#endif  // SIM_SOFTHCA_BROKER_QP_RULES_H_
