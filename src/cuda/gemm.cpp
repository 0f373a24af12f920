#include "cuda/gemm.h"

#include <algorithm>
#include <climits>
#include <optional>
#include <vector>

namespace loopfuse::cuda {
namespace {

/// An index of a product, and how many elements it moves each operand by.
struct Dimension {
  int64_t extent;
  int64_t a, b, c;

  /// Whether one index could run through `inner`, then on through this.
  [[nodiscard]] bool continues(const Dimension& inner) const {
    return a == inner.a * inner.extent && b == inner.b * inner.extent &&
           c == inner.c * inner.extent;
  }
};

struct Operand {
  int operation;
  int leading;
};

/// cuBLAS is column-major, so it takes a row-major matrix as it is and sees its transpose.
std::optional<Operand> operand(int64_t rows, int64_t row_stride, int64_t columns,
                               int64_t column_stride) {
  if (std::max({rows, row_stride, columns, column_stride}) > INT_MAX) {
    return std::nullopt;
  }
  if ((columns == 1 || column_stride == 1) && (rows == 1 || row_stride >= columns)) {
    return Operand{kAsItIs, static_cast<int>(rows == 1 ? columns : row_stride)};
  }
  if ((rows == 1 || row_stride == 1) && (columns == 1 || column_stride >= rows)) {
    return Operand{kTransposed, static_cast<int>(columns == 1 ? rows : column_stride)};
  }
  return std::nullopt;
}

/// One matrix product.
struct Gemm {
  explicit Gemm(const lf::Product& p)
      : m{p.m, p.a.row, 0, p.c.row},
        n{p.n, 0, p.b.column, p.c.column},
        k{p.k, p.a.column, p.b.row, 0} {}

  [[nodiscard]] auto a() const { return operand(m.extent, m.a, k.extent, k.a); }
  [[nodiscard]] auto b() const { return operand(k.extent, k.b, n.extent, n.b); }
  [[nodiscard]] auto c() const { return operand(m.extent, m.c, n.extent, n.c); }
  [[nodiscard]] bool is_valid() const { return a() && b() && c() && c()->operation == kAsItIs; }

  /// Makes `outer` part of m if it shares b, or of k if it shares c, where the strides line up.
  bool absorb(const Dimension& outer) {
    if (outer.b != 0 && outer.c != 0) {
      return false;
    }
    Gemm wider = *this;
    Dimension& inner = outer.c == 0 ? wider.k : wider.m;
    if (inner.extent == 1) {
      inner = outer;
    } else if (outer.continues(inner)) {
      inner.extent *= outer.extent;
    } else {
      return false;
    }
    if (!wider.is_valid()) {
      return false;
    }
    *this = wider;
    return true;
  }

  Dimension m, n, k;
};

template <class T>
struct Pointers {
  const T* a;
  const T* b;
  T* c;

  [[nodiscard]] Pointers moved(const Dimension& along, int64_t i) const {
    return {a + i * along.a, b + i * along.b, c + i * along.c};
  }
};

template <class T>
class Multiplier {
 public:
  Multiplier(SingleGemm<T>* single, BatchedGemm<T>* batched, Handle handle,
             const lf::Product& product)
      : single_(single), batched_(batched), handle_(handle), product_(product), gemm_(product) {}

  void run(std::span<const lf::Array> arrays, lf::Part part) {
    constexpr int64_t kSize = sizeof(T);
    const lf::Product& p = product_;
    const lf::Array& a = arrays[p.a.array];
    const lf::Array& b = arrays[p.b.array];
    const lf::Array& c = arrays[p.c.array];
    const auto start = [&](const lf::Array& array, const lf::Matrices& matrices) {
      return array.at<T>(part.steps.first, part.rows.first) + matrices.offset;
    };
    Pointers<T> at{start(a, p.a), start(b, p.b), start(c, p.c)};
    const Dimension outer[] = {
        {p.batch, p.a.batch, p.b.batch, p.c.batch},
        {part.rows.last - part.rows.first, a.row / kSize, b.row / kSize, c.row / kSize},
        {part.steps.last - part.steps.first, a.step / kSize, b.step / kSize, c.step / kSize}};
    for (Dimension dimension : outer) {
      // Backward walks time in reverse, but a product may take the steps in any order.
      if (std::max({dimension.a, dimension.b, dimension.c}) <= 0) {
        at = at.moved(dimension, dimension.extent - 1);
        dimension = {dimension.extent, -dimension.a, -dimension.b, -dimension.c};
      }
      if (dimension.extent > 1 && !gemm_.absorb(dimension)) {
        batch_or_loop(dimension);
      }
    }
    call(at, loops_);
  }

 private:
  /// A call has one batch dimension, which goes to the longest that can run in parallel.
  void batch_or_loop(Dimension dimension) {
    if (batch_.extent > 1 && dimension.continues(batch_) &&
        batch_.extent * dimension.extent <= INT_MAX) {
      batch_.extent *= dimension.extent;
      return;
    }
    const bool can_batch =
        dimension.a >= 0 && dimension.b >= 0 && dimension.c > 0 && dimension.extent <= INT_MAX;
    if (can_batch && dimension.extent > batch_.extent) {
      std::swap(dimension, batch_);
    }
    loops_.push_back(dimension);
  }

  void call(Pointers<T> at, std::span<const Dimension> loops) const {
    if (!loops.empty()) {
      for (int64_t i = 0; i < loops[0].extent; ++i) {
        call(at.moved(loops[0], i), loops.subspan(1));
      }
      return;
    }
    check_cublas(call_once(at), "multiply matrices");
  }

  /// The transpose of c is that of b times that of a.
  [[nodiscard]] Status call_once(Pointers<T> at) const {
    const T alpha = 1;
    const T beta = product_.mode == lf::ProductMode::Add || product_.mode == lf::ProductMode::Sum;
    const Operand a = gemm_.a().value();
    const Operand b = gemm_.b().value();
    const Operand c = gemm_.c().value();
    // With a batch of one, the batched call of some versions is far slower on a long sum, such as
    // a weight's gradient. PyTorch avoids it too.
    if (batch_.extent == 1) {
      return single_(handle_, b.operation, a.operation, gemm_.n.extent, gemm_.m.extent,
                     gemm_.k.extent, &alpha, at.b, b.leading, at.a, a.leading, &beta, at.c,
                     c.leading);
    }
    return batched_(handle_, b.operation, a.operation, gemm_.n.extent, gemm_.m.extent,
                    gemm_.k.extent, &alpha, at.b, b.leading, batch_.b, at.a, a.leading, batch_.a,
                    &beta, at.c, c.leading, batch_.c, batch_.extent);
  }

  SingleGemm<T>* single_;
  BatchedGemm<T>* batched_;
  Handle handle_;
  const lf::Product& product_;
  Gemm gemm_;
  Dimension batch_{1, 0, 0, 0};
  std::vector<Dimension> loops_;
};

}  // namespace

bool suits_cublas(const lf::Product& product) { return Gemm(product).is_valid(); }

void multiply(const CublasApi& cublas, Handle handle, const lf::Product& product,
              std::span<const lf::Array> arrays, lf::Part part) {
  if (product.element_bytes == sizeof(float)) {
    Multiplier<float>(cublas.cublasSgemm_v2, cublas.cublasSgemmStridedBatched, handle, product)
        .run(arrays, part);
  } else {
    Multiplier<double>(cublas.cublasDgemm_v2, cublas.cublasDgemmStridedBatched, handle, product)
        .run(arrays, part);
  }
}

}  // namespace loopfuse::cuda
