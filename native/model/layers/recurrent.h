/* Layers that keep a state of a fixed size in place of a cache. */
#pragma once

#include "model/layers/layers.h"

/* Of the layer that is being built. Unless the file has a flag for each, all are but the last of each interval. */
bool gs_is_recurrent(gs_builder *b, int default_interval);

/* A causal convolution of each column, with a state of its own. The biases may be absent. */
gs_value gs_convolved(gs_builder *b, gs_value x, gs_weight taps, gs_weight biases, gs_convolution_args args);

/* From the products of Q, K, V and the gates to the output product. `is_grouped` is as in gs_recurrent_heads. */
gs_value gs_delta_net(gs_builder *b, gs_value x, bool is_grouped, gs_activation gate);

/* Mamba-2's mixer, from its input product to its output product. */
gs_value gs_mamba2(gs_builder *b, gs_value x);

/* LFM2's: a convolution with a gate on each side. */
gs_value gs_short_convolution(gs_builder *b, gs_value x);
