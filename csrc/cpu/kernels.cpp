#include "kernels.h"

namespace pk::PK_ISA {

extern const Kernels kernels{attention_forward,    attention_backward,     low_rank_forward,
                             low_rank_backward,    lora_forward,           lora_backward,
                             hypergrid_forward,    hypergrid_backward,     activate_forward,
                             activate_backward,    add_norm_forward,       add_norm_backward,
                             rope_forward,         rope_backward,          cross_entropy_forward,
                             cross_entropy_finish, cross_entropy_backward, product,
                             unpack_weight,        gathered_through,       gathered_weight_grad};

}  // namespace pk::PK_ISA
