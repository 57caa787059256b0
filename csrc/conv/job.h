// One call of a ConvRNN with the built-in encoder. cola_kernels/spec/conv.py describes it.
#pragma once

#include "online/job.h"

namespace cola::conv {

// A tensor that learns, and how far the learning weights are ahead of it. `lead` is absent where there is no average.
struct Learnt {
  Array weight, lead;
};

// Kernels are [out, 3, 3, in] with any strides.
struct EncoderLayer {
  Learnt kernel, bias;
  Array norms;  // [2 + out]: the averages of 1, of |patch|^2 and of each channel's (d / w)^2
  bool trained;
};

enum ShowingSlot { kShowingCount, kShowingRate, kShowingShare, kShowingWeights };

struct Job {
  // The readout sees the maps' means as the outputs of an online net's top layer. This is that net's call: it has the
  // loss, the settings, the masks, the targets, the readout, the statistics and the state of the first position.
  ModelCall head;
  Type type;
  std::vector<EncoderLayer> encoder;
  double encoder_lr_ratio;
  Learnt input_kernel, recurrent_kernel, bias;
  bool still;              // each row has one image for all steps
  Array images;            // [T, B, C, Y, X]; with `still`, T is 1
  Array input_grad;        // optional, like `images`; contiguous, and given as zeros
  Array showing;           // optional, [kShowingWeights + B]
  Array state, new_state;  // [planes, Y, X, B, H]; the first is optional
};

// If there is a fault, or `watch` has stopped the call, the model is not changed.
template <Isa>
Fault run(const Job& job, const Runtime& runtime, Watch& watch);

}  // namespace cola::conv
