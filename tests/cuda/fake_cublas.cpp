#include <cublas_v2.h>

#include <algorithm>
#include <bit>

#include "fake.h"

struct cublasContext {
  CUstream stream = nullptr;
  cublasMath_t mode = CUBLAS_DEFAULT_MATH;
};

namespace {

/// A batch of column-major matrices.
template <class T>
struct Matrices {
  T* data;
  cublasOperation_t operation;
  int leading;
  long long stride;

  [[nodiscard]] bool holds(int rows, int columns) const {
    return leading >= std::max(1, operation == CUBLAS_OP_N ? rows : columns) && stride >= 0;
  }

  T& operator()(long long batch, long long row, long long column) const {
    return data[batch * stride +
                (operation == CUBLAS_OP_N ? row + column * leading : column + row * leading)];
  }
};

float as_tf32(float x) {
  constexpr unsigned kDroppedBits = (1 << 13) - 1;
  return std::bit_cast<float>((std::bit_cast<unsigned>(x) + kDroppedBits / 2) & ~kDroppedBits);
}

double as_tf32(double x) { return x; }

template <class T>
cublasStatus_t gemm(cublasHandle_t handle, int m, int n, int k, T alpha, Matrices<const T> a,
                    Matrices<const T> b, T beta, Matrices<T> c, int batches) {
  if (std::min({m, n, k, batches}) < 0 || !a.holds(m, k) || !b.holds(k, n) || !c.holds(m, n) ||
      (batches > 1 && c.stride == 0)) {
    return CUBLAS_STATUS_INVALID_VALUE;
  }
  fake::count("products");
  const auto rounded = [is_rough = handle->mode != CUBLAS_DEFAULT_MATH](T x) {
    return is_rough ? as_tf32(x) : x;
  };
  const bool is_wrong = fake::has_fault(beta == 0 ? "wrong products" : "wrong sums");
  const CUresult result = fake::enqueue(handle->stream, [=] {
    for (int batch = 0; batch < batches; ++batch) {
      for (int j = 0; j < n; ++j) {
        for (int i = 0; i < m; ++i) {
          double sum = 0;
          for (int l = is_wrong ? 1 : 0; l < k; ++l) {
            sum += rounded(a(batch, i, l)) * rounded(b(batch, l, j));
          }
          c(batch, i, j) = alpha * sum + (beta == 0 ? 0 : beta * c(batch, i, j));
        }
      }
    }
    return CUDA_SUCCESS;
  });
  return result == CUDA_SUCCESS ? CUBLAS_STATUS_SUCCESS : CUBLAS_STATUS_EXECUTION_FAILED;
}

}  // namespace

cublasStatus_t cublasCreate(cublasHandle_t* handle) {
  *handle = new cublasContext;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetStream(cublasHandle_t handle, cudaStream_t streamId) {
  *handle = {.stream = streamId, .mode = handle->mode};
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetMathMode(cublasHandle_t handle, cublasMath_t mode) {
  handle->mode = mode;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSgemm(cublasHandle_t handle, cublasOperation_t transa,
                           cublasOperation_t transb, int m, int n, int k, const float* alpha,
                           const float* A, int lda, const float* B, int ldb, const float* beta,
                           float* C, int ldc) {
  return gemm<float>(handle, m, n, k, *alpha, {A, transa, lda, 0}, {B, transb, ldb, 0}, *beta,
                     {C, CUBLAS_OP_N, ldc, 0}, 1);
}

cublasStatus_t cublasDgemm(cublasHandle_t handle, cublasOperation_t transa,
                           cublasOperation_t transb, int m, int n, int k, const double* alpha,
                           const double* A, int lda, const double* B, int ldb, const double* beta,
                           double* C, int ldc) {
  return gemm<double>(handle, m, n, k, *alpha, {A, transa, lda, 0}, {B, transb, ldb, 0}, *beta,
                      {C, CUBLAS_OP_N, ldc, 0}, 1);
}

cublasStatus_t cublasSgemmStridedBatched(cublasHandle_t handle, cublasOperation_t transa,
                                         cublasOperation_t transb, int m, int n, int k,
                                         const float* alpha, const float* A, int lda,
                                         long long strideA, const float* B, int ldb,
                                         long long strideB, const float* beta, float* C, int ldc,
                                         long long strideC, int batchCount) {
  fake::count("batched products");
  return gemm<float>(handle, m, n, k, *alpha, {A, transa, lda, strideA}, {B, transb, ldb, strideB},
                     *beta, {C, CUBLAS_OP_N, ldc, strideC}, batchCount);
}

cublasStatus_t cublasDgemmStridedBatched(cublasHandle_t handle, cublasOperation_t transa,
                                         cublasOperation_t transb, int m, int n, int k,
                                         const double* alpha, const double* A, int lda,
                                         long long strideA, const double* B, int ldb,
                                         long long strideB, const double* beta, double* C, int ldc,
                                         long long strideC, int batchCount) {
  fake::count("batched products");
  return gemm<double>(handle, m, n, k, *alpha, {A, transa, lda, strideA}, {B, transb, ldb, strideB},
                      *beta, {C, CUBLAS_OP_N, ldc, strideC}, batchCount);
}
