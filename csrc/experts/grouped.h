// The host interface of the grouped matmuls, which need sm_90a. Matrices are as in common/matrix.h.
#pragma once

#include "common/matrix.h"

namespace stepgraph {

constexpr int kMostGroups = 1024;

// Rows are numbered group by group.
struct Groups {
  Address ends;   // int64 [count]
  Address order;  // int64 [rows]: each row's choice
  int count, rows;
};

// Row r lies at r if the share is 0, and otherwise at order[r] / share.
struct GroupedRows {
  Address at;
  int width, share;
};

// x W^T + low high^T + bias, with each row's own group's W, high and bias. W is
// [groups][width][x.width], or [groups][x.width][width] if `transposed`; high lies likewise.
struct GroupedLinear {
  Dtype dtype;
  Groups groups;
  GroupedRows x;
  Address weights;
  bool transposed;
  int width;
  Address bias;
  GroupedRows low;
  Address high;
};

// y = the product. Rows after the last group are left as they are.
void grouped_linear(GroupedLinear op, GroupedRows y, Address stream);

// The product has two halves, each a multiple of 64 wide. `hidden` is the activation of half number
// `gate` times the other. `z`, if present, keeps the product for grouped_gate_backward alone.
void grouped_gate(GroupedLinear op, Activation kind, int gate, Address hidden, Address z,
                  Address stream);

// The product is the gradient of `hidden` times the choice's score, which is fp32. dz gets the
// gradient of z. `hidden`, if present, is computed again, times the score. `dscores` is fp32
// [choices][width / 64], and gets parts of the scores' gradients.
void grouped_gate_backward(GroupedLinear op, Activation kind, int gate, Address z, Address scores,
                           Address dz, Address hidden, Address dscores, Address stream);

// sums[group] = a^T b over the group's rows. `counter` is an int32 that holds 0.
void grouped_outer(Dtype dtype, Groups groups, GroupedRows a, GroupedRows b, Address sums,
                   Address counter, Address stream);

}  // namespace stepgraph
