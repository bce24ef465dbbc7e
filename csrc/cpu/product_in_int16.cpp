// A layer's product on x86's 16-bit integer multipliers, which do twice the work of its float32 ones.
//
// The left operand is quantised once, and the weight a tile at a time. Sums within a block are exact, and the blocks
// are added in order, so a result depends on its own row and its unit of columns: not on the batch or the threads.
#if defined(__AVX2__)
#include "bottleneck.h"
#include "gemm_in_int16.h"
#include "kernels.h"
#include "layer_weight.h"

namespace pk::PK_ISA {
namespace {

constexpr Index TALLEST = 1024;  // rows that share one quantising of the weight

// Some rows of the left operand in integers, block after block.
class Band {
 public:
  Band(const LayerProduct& p, Index height)
      : step(round_up(cdiv(p.K, cdiv(p.K, BLOCK)), 64)),
        blocks(cdiv(p.K, step)),
        p_(p),
        height_(round_up(height, W)),
        values_((blocks * height_ + 2 * MR) * PAIRS),
        scales_(blocks * height_),
        terms_(blocks * height_),
        wide_(blocks * height_ / W) {}

  void quantise(Index first, Index count, int threads) {
    begin = first, rows = count;
    parallel_for(rows * p_.K > 32768 ? threads : 1, cdiv(rows, W), [&](Index group) {
      const Index row = group * W, count = min(W, rows - row);
      for (Index block = 0; block < blocks; ++block) {
        *wide(block, row) = quantise_rows(source(block, row), count, depth(block), BlockScales::LEAST_IN_INPUT,
                                          {values(block, row), PAIRS}, scales(block, row));
        for (Index i = row; !p_.vnni && i < row + count; ++i)
          *(uint32_t*)terms(block, i) = term_of_row(values(block, i), pairs(block));
      }
    });
  }

  Index depth(Index block) const { return min(step, p_.K - block * step); }
  Index pairs(Index block) const { return round_up(depth(block), 4) / 2; }
  Rows source(Index block, Index row) const { return rows_of(p_.a).from(begin + row, block * step); }
  float* values(Index block, Index row) const { return values_ + (block * height_ + row) * PAIRS; }
  float* scales(Index block, Index row) const { return scales_ + block * height_ + row; }
  float* terms(Index block, Index row) const { return terms_ + block * height_ + row; }
  uint32_t* wide(Index block, Index row) const { return (uint32_t*)(float*)wide_ + (block * height_ + row) / W; }

  bool is_wide(Index block, Index row) const { return *wide(block, row) >> (row & (W - 1)) & 1; }

  const Index step, blocks;
  Index begin = 0, rows = 0;

 private:
  const LayerProduct& p_;
  const Index height_;
  const Buffer values_, scales_, terms_, wide_;
};

// Some rows of a band, times up to SLAB columns of the weight.
struct Task {
  Index first, rows, col, width;
};

class Worker {
 public:
  Worker(const LayerProduct& p, const Band& band, Index most_rows)
      : p_(p),
        band_(band),
        weight_(p),
        tile_(PAIRS * SLAB),
        floats_(BLOCK * spread_stride(SLAB)),
        sums_(most_rows * SLAB) {}

  // Returns the next task. That is claimed one block early, to fetch its weights, unless that could leave a thread
  // idle.
  template <class Claim>
  Task run(const Task task, Claim claim, bool early) {
    task_ = task;
    Task next{};
    for (Index block = 0; block < band_.blocks; ++block) {
      const bool last = block + 1 == band_.blocks;
      ahead_.clear();
      if (last && early) next = claim();
      expect(last ? next : task, last ? 0 : block + 1);
      add_block(block, last);
    }
    return early ? next : claim();
  }

 private:
  Matrix sums() const { return {sums_, SLAB}; }
  Matrix pairs_at(Index col) const { return {tile_ + col / PANEL * PANEL * PAIRS + col % PANEL, PANEL}; }

  void expect(const Task& task, Index block) {
    const Index k = block * band_.step, depth = band_.depth(block);
    p_.turned ? weight_.expect(ahead_, task.col, k, task.width, depth)
              : weight_.expect(ahead_, k, task.col, depth, task.width);
  }

  void expect_results(Index row, Index rows) const {
    const Rows c = rows_of(p_.c).from(band_.begin + task_.first + row, task_.col);
    for (Index i = 0; i < rows; ++i)
      for (Index byte = 0; byte < task_.width * element_size(c.dtype); byte += 64)
        __builtin_prefetch(c.row(i) + byte, 1);
  }

  // Each of these two fills the tile and its scales, and returns a bit for each wide column.
  uint64_t quantise_turned(Index block) {
    const Index depth = band_.depth(block);
    const Matrix floats{floats_, BLOCK}, pairs{floats_ + W * BLOCK, PAIRS};
    uint64_t wide = 0;
    for (Index col = 0; col < task_.width; col += W) {
      const Index count = min(W, task_.width - col);
      const Rows from = weight_.tile(task_.col + col, block * band_.step, count, depth, floats.as_rows());
      wide |= uint64_t(quantise_rows(from, count, depth, BlockScales::LEAST_IN_WEIGHT, pairs, scales_ + col)) << col;
      pack_transposed(pairs.as_rows(), count, round_up(cdiv(depth, 2), W), pairs_at(col));
    }
    return wide;
  }

  uint64_t quantise_straight(Index block) {
    const Matrix floats{floats_, spread_stride(SLAB)};
    uint64_t wide = 0;
    weight_.load(block * band_.step, task_.col, band_.depth(block), task_.width, floats);
    for (Index col = 0; col < task_.width; col += W)
      wide |= uint64_t(quantise_columns(floats.from(0, col), band_.depth(block), pairs_at(col), scales_ + col)) << col;
    return wide;
  }

  void add_block(Index block, bool last) {
    const uint64_t wide_columns = p_.turned ? quantise_turned(block) : quantise_straight(block);
    const Index pairs = band_.pairs(block), height = rows_in_registers(p_.vnni), width = task_.width;
    for (Index col = 0; !p_.vnni && col < width; col += W)
      store(terms_ + col, (Vec)terms_of_columns(pairs_at(col), pairs));
    float least[SLAB / UNIT];
    for (Index col = 0; col < width; col += UNIT)
      least[col / UNIT] = least_result(scales_ + col, min(UNIT, width - col));
    const Index pieces = cdiv(p_.turned ? width * 4 : BLOCK, cdiv(task_.rows, height));
    Index finished = 0;  // rows before the first that needs floats
    for (Index row = 0; row < task_.rows; row += height) {
      const Index rows = min(height, task_.rows - row), first = task_.first + row;
      ahead_.advance(pieces);
      if (block == 0) fill_zero(sums().from(row), rows, width);
      if (last) expect_results(row, rows);
      for (Index i = 0; i < rows; ++i) redo_[row + i] = band_.is_wide(block, first + i) ? 0xFF : 0;
      const float* const a = band_.values(block, first);
      BlockProduct part{pairs,
                        a,
                        band_.scales(block, first),
                        band_.terms(block, first),
                        tile_,
                        scales_,
                        terms_,
                        sums().row(row),
                        a + height * PAIRS,
                        redo_ + row,
                        0,
                        least};
      for (Index col = 0; col < width; col += PANEL, part = part.next_panel(height)) {
        const Index vectors = cdiv(width - col, W);
        W == 16 || p_.vnni ? multiply_block<true>(part, rows, vectors) : multiply_block<W == 16>(part, rows, vectors);
      }
      bool whole = finished == row && !wide_columns;
      for (Index i = 0; i < rows; ++i) whole &= !redo_[row + i];
      if (whole) finished += rows;
      if (whole && last) emit(row, rows);
    }
    if (finished == task_.rows) return;
    add_in_floats(block, wide_columns);
    if (last) emit(finished, task_.rows - finished);
  }

  // What the integers left out: the wide columns, and each row's marked units.
  void add_in_floats(Index block, uint64_t wide_columns) {
    constexpr Index RUN = 4 * MR;
    const Index depth = band_.depth(block), width = task_.width;
    const Panels panels = Matrix{floats_, spread_stride(SLAB)};  // as `quantise_straight` leaves it
    alignas(64) float left[RUN * BLOCK], results[RUN * SLAB];
    for (Index col = 0; p_.turned && col < width; col += W) {
      const Index count = min(W, width - col);
      const Rows from = weight_.tile(task_.col + col, block * band_.step, count, depth, Matrix{left, BLOCK}.as_rows());
      pack_transposed(from, count, depth, panels.from(0, col));
    }
    for (Index row = 0; row < task_.rows;) {
      Index chosen[RUN], count = 0;
      for (; row < task_.rows && count < RUN; ++row) {
        if (!wide_columns && !redo_[row]) continue;
        load_rows(band_.source(block, task_.first + row), 1, depth, {left + count * BLOCK, 0});
        chosen[count++] = row;
      }
      if (count) multiply_panel(count, width, depth, Matrix{left, BLOCK}, panels, {results, SLAB}, {}, nullptr);
      for (Index i = 0; i < count; ++i) {
        float* const to = sums().row(chosen[i]);
        for (Index col = 0; col < width; col += W) {
          const uint32_t wanted = redo_[chosen[i]] >> col / UNIT & 1 ? ~0u : uint32_t(wide_columns >> col);
          const Ints where = ((Words{} + wanted) >> (Words)lanes() & 1) != 0;
          store(to + col, where ? load(to + col) + load(results + i * SLAB + col) : load(to + col));
        }
      }
    }
  }

  void emit(Index row, Index rows) const {
    const Rows c = rows_of(p_.c).from(band_.begin + task_.first + row, task_.col);
    const Matrix from = sums().from(row);
    const Index width = task_.width;
    if (p_.bias.data) {
      alignas(64) float bias[SLAB];
      load_rows(rows_of(p_.bias).from(0, task_.col), 1, width, {bias, 0});
      for (Index i = 0; i < rows; ++i) add_rows({bias, 0}, 1, width, from.row(i));
    }
    with_type(c.dtype, [=, adds = p_.adds](auto type) {
      for (Index i = 0; i < rows; ++i) {
        char* const to = c.row(i);
        for (Index j = 0; j < width; j += W) {
          const Vec value = load(from.row(i) + j);
          write(type, to, j, width, adds ? value + read(type, to, j, width) : value);
        }
      }
    });
  }

  const LayerProduct& p_;
  const Band& band_;
  const LayerWeight weight_;
  const Buffer tile_, floats_, sums_;
  alignas(64) float scales_[SLAB], terms_[SLAB];
  uint8_t redo_[TALLEST];
  Task task_{};
  Lookahead ahead_;
};

}  // namespace

void product_in_int16(const LayerProduct& p, int threads) {
  const Index height = cdiv(p.M, cdiv(p.M, TALLEST)), units = cdiv(p.N, UNIT);
  const Index slabs = min(round_up(cdiv(p.N, SLAB), threads), max(cdiv(p.N, SLAB), units / 2));
  Band band(p, height);
  for (Index begin = 0; begin < p.M; begin += height) {
    band.quantise(begin, min(height, p.M - begin), threads);
    // Rows are shared out only where the columns are too few.
    const Index share = max(round_up(cdiv(band.rows, cdiv(threads, slabs)), 12), 8 * MR);
    const Index count = slabs * cdiv(band.rows, share);
    parallel(threads, count, [&](Tasks& tasks) {
      Index index;
      auto claim = [&]() -> Task {
        if (!tasks.next(index)) return {};
        const Index slab = index % slabs, first = index / slabs * share, col = slab * units / slabs * UNIT;
        return {first, min(share, band.rows - first), col, min((slab + 1) * units / slabs * UNIT, p.N) - col};
      };
      Worker worker(p, band, min(share, band.rows));
      for (Task task = claim(); task.width;) task = worker.run(task, claim, index + 2 * threads < count);
    });
  }
}

}  // namespace pk::PK_ISA
#endif
