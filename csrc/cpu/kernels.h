// The entry points of one instruction set.
#pragma once

#include "api.h"

namespace pk::PK_ISA {

void attention_forward(const Attention&, int threads);
void attention_backward(const Attention&, const AttentionGrads&, int threads);
void low_rank_forward(const LowRank&, const LowRankOutput&, int threads);
void low_rank_backward(const LowRank&, const LowRankGrads&, int threads);
void lora_forward(const Lora&, int threads);
void lora_backward(const Lora&, int threads);
void hypergrid_forward(const HyperGrid&, const Tensor& bias, const Tensor& y, int threads);
void hypergrid_backward(const HyperGrid&, const HyperGridGrads&, int threads);
void activate_forward(const Activate&, const Tensor& out, int threads);
void activate_backward(const Activate&, const ActivateGrads&, int threads);
void add_norm_forward(const Norm&, const NormOutput&, int threads);
void add_norm_backward(const Norm&, const NormGrads&, int threads);
void rope_forward(const Rope&, const QueryKey& out, int threads);
void rope_backward(const Rope&, const QueryKey& d_out, const QueryKey& grads, int threads);
void cross_entropy_forward(const CrossEntropy&, const Chunk&, const Running&, const Tensor& slopes, int threads);
void cross_entropy_finish(const CrossEntropy&, const Running&, const LossOutput&, int threads);
void cross_entropy_backward(const CrossEntropy&, const Chunk&, const float* lse, const float* d_losses, int threads);
void product(const LayerProduct&, int threads);
void unpack_weight(const LayerProduct&, Index first, int threads);
void product_in_int16(const LayerProduct&, int threads);  // with AVX2 or more
void gathered_through(const Gathered&, const GatheredPass&, int threads);
void gathered_weight_grad(const Gathered&, const GatheredGrad&, int threads);

}  // namespace pk::PK_ISA
