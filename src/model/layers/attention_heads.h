#pragma once

#include "model/layer.h"
#include "model/sharding.h"
#include "ops/decode_buffers.h"

namespace samestep {

// What every kind of attention has: heads that tensor ranks share out, and their keys and values.
class AttentionHeads : public Layer {
 public:
  void check_layout(const LayoutCheck& check) const override {
    const int64_t ranks = check.layout.tensor;
    if (ranks <= shape_.kv_heads || (ranks % shape_.kv_heads == 0 && ranks <= shape_.heads)) return;
    check.refuse("tensor", ranks, "above the model's ", shape_.kv_heads, " key-value heads it ",
                 "must be a multiple of them, and at most its ", shape_.heads, " heads");
  }

  CacheEntry cache_entry(const Place& place) const override { return {shape_at(place)}; }

  bool can_decode_in(const DecodeBuffers& buffers, const Place& place) const override {
    return buffers.supports(shape_at(place));
  }

 protected:
  explicit AttentionHeads(const AttentionShape& shape) : shape_(shape) {}

  // So many values for each query head.
  Band by_query(int64_t size) const { return {shape_.kv_heads, shape_.group(), size}; }
  Band queries() const { return by_query(shape_.head_dim); }
  Band keys() const { return {shape_.kv_heads, 1, shape_.head_dim}; }  // Values are split alike.

  // The heads that one tensor rank has.
  AttentionShape shape_at(const Place& place) const {
    AttentionShape own = shape_;
    own.heads = by_query(1).part(place.tensor_rank(), place.layout.tensor).size;
    own.kv_heads = keys().part(place.tensor_rank(), place.layout.tensor).size / shape_.head_dim;
    return own;
  }

 private:
  AttentionShape shape_;
};

}  // namespace samestep
