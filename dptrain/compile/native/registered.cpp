// The library for training, which registers the operators with torch's dispatcher.
#include "operators.h"

#include <torch/csrc/stable/library.h>

namespace dptrain {

STABLE_TORCH_LIBRARY_IMPL(dptrain_native, CPU, library) {
  // `operators.py` has loaded OpenBLAS.
  use_openblas(dlopen(kOpenBlasName, RTLD_NOW | RTLD_NOLOAD));
  library.impl("matmul", TORCH_BOX(&matmul));
  library.impl("grouped_matmul", TORCH_BOX(&grouped_matmul));
  library.impl("grouped_outer", TORCH_BOX(&grouped_outer));
  library.impl("index_add", TORCH_BOX(&index_add));
  library.impl("project", TORCH_BOX(&project_rows));
  library.impl("evaluate", TORCH_BOX(&evaluate_rows));
}

}  // namespace dptrain
