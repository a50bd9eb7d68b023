// Making tensors, and reading them as matrices, through torch's stable C interface alone.
//
// A package runs in whatever libtorch DeePMD-kit was built with, so it cannot use torch's C++ interface, which
// changes with each release.
#pragma once
// The headers then offer nothing that torch 2.11 lacks.
#define TORCH_TARGET_VERSION (((0ULL + 2) << 56) | ((0ULL + 11) << 48))
#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

#include <optional>
#include <vector>

#include "openblas.h"

namespace dptrain {

using torch::headeronly::ScalarType;
using torch::stable::get_num_threads;
using torch::stable::Tensor;
using OptionalTensor = std::optional<Tensor>;
using Shape = std::vector<Int>;

// Call `kernel` with a zero of the tensor's type, which must be float64 or float32.
template <class Kernel>
void with_float_type(const Tensor& tensor, Kernel kernel) {
  if (tensor.scalar_type() == ScalarType::Double) return kernel(0.0);
  STD_TORCH_CHECK(tensor.scalar_type() == ScalarType::Float, "dptrain has no kernel for ", tensor.scalar_type());
  kernel(0.0f);
}

// Call `kernel` with a zero of the tensor's type, which may also be int64, int32 or bool.
template <class Kernel>
void with_any_type(const Tensor& tensor, Kernel kernel) {
  switch (tensor.scalar_type()) {
    case ScalarType::Long: return kernel(int64_t{});
    case ScalarType::Int: return kernel(int32_t{});
    case ScalarType::Bool: return kernel(false);
    default: return with_float_type(tensor, kernel);
  }
}

inline Shape shape_of(const Tensor& tensor) { return tensor.sizes().vec(); }

// Return a new contiguous tensor of the type of `like`.
inline Tensor empty(const Shape& shape, const Tensor& like) {
  Shape strides(shape.size(), 1);
  for (Int axis = shape.size() - 1; axis > 0; --axis) {
    strides[axis - 1] = strides[axis] * std::max<Int>(shape[axis], 1);
  }
  int32_t type;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_dtype(like.get(), &type));
  AtenTensorHandle handle;
  // `model/device.py` knows a lack of memory by this function's name in the message.
  TORCH_ERROR_CODE_CHECK(aoti_torch_empty_strided(shape.size(), shape.data(), strides.data(), type,
                                                  aoti_torch_device_type_cpu(), 0, &handle));
  return Tensor(handle);
}

// Copy `source` into `target`, with broadcasting and a change of type if they differ, and return `target`.
inline Tensor copy_into(const Tensor& target, const Tensor& source) {
  TORCH_ERROR_CODE_CHECK(aoti_torch_copy_(target.get(), source.get(), /*non_blocking=*/0));
  return target;
}

inline Tensor as_contiguous(const Tensor& tensor) {
  return tensor.is_contiguous() ? tensor : copy_into(empty(shape_of(tensor), tensor), tensor);
}

// Return the numbers of a tensor of one axis, which may have any type of integers, as contiguous int64.
inline Tensor as_indices(const Tensor& tensor) {
  const bool is_long = tensor.scalar_type() == ScalarType::Long;
  return as_contiguous(is_long ? tensor : torch::stable::to(tensor, ScalarType::Long));
}

// A tensor of three axes as a stack of matrices, or one of two axes as a stack of one.
template <class T>
class Stack {
 public:
  explicit Stack(const Tensor& tensor)
      : first_{static_cast<T*>(tensor.data_ptr()), tensor.size(-2), tensor.size(-1), tensor.stride(-2),
               tensor.stride(-1)},
        count_(tensor.dim() == 3 ? tensor.size(0) : 1),
        stride_(tensor.dim() == 3 ? tensor.stride(0) : 0) {}

  Matrix<T> operator[](Int index) const {
    Matrix<T> matrix = first_;
    matrix.data += index * stride_;
    return matrix;
  }

  // Whether the rows of all the matrices are evenly spaced, so that `joined` can be called.
  bool can_be_joined() const {
    return count_ == 1 || first_.rows == 1 || stride_ == first_.rows * first_.row_stride;
  }

  // Return the matrices one below the other, as one.
  Matrix<T> joined() const {
    const Int row_stride = first_.rows == 1 && count_ > 1 ? stride_ : first_.row_stride;
    return {first_.data, count_ * first_.rows, first_.columns, row_stride, first_.column_stride};
  }

 private:
  Matrix<T> first_;
  Int count_;
  Int stride_;
};

// Return the tensor itself if BLAS can read its matrices where they lie, and otherwise a copy.
inline Tensor for_blas(const Tensor& tensor) {
  return Stack<char>(tensor)[0].suits_blas() ? tensor : as_contiguous(tensor);
}

// Return the tensor itself if BLAS can read all its rows as one matrix, and otherwise a copy.
inline Tensor joined_for_blas(const Tensor& tensor) {
  const Stack<char> layout(tensor);
  return layout.can_be_joined() && layout.joined().suits_blas() ? tensor : as_contiguous(tensor);
}

}  // namespace dptrain
