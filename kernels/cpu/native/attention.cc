#include "attention.h"

#include <atomic>
#include <vector>

#include "parallel.h"
#include "profile.h"
#include "spans.h"
#include "weights.h"

namespace hloserve {
namespace {

constexpr int kRows = 6;  // queries that share one reading of a KV head

// Up to kRows queries of one sequence. They are numbered token by token, and within one by head.
class Queries {
 public:
  Queries(const Attention& op, int64_t request, int64_t head, int64_t first, int count)
      : sequence(op, request, head), count(count), op_(op), first_(first) {}

  bool is_first() const { return first_ == 0; }  // of its KV head
  int64_t first_span() const { return FirstSeen(0) / kSpan; }
  int64_t num_spans() const { return LastSeen(count - 1) / kSpan + 1 - first_span(); }
  int64_t partials_size() const { return count * Partial::Size(op_.value_dim); }

  // Calls `use(span, partials)` for some spans. It writes them where `place(span)` says.
  void Attend(int64_t from, int64_t to, auto place, auto use) const {
    thread_local Scratch scratch;
    float *scores = scratch.Get<float>(count * (kScoreStride + op_.head_dim)),
          *q = scores + count * kScoreStride;
    for (int r = 0; r < count; ++r)
      PrepareHead(op_, op_.q, Token(r), Head(r), q + r * op_.head_dim);
    for (int64_t span = from; span < to; ++span) {
      WithConstant<kRows>(count, [&]<int kCount>() {
        // Later tiles find the head in cache.
        is_first() ? AttendSpan<kCount, true>(span, q, scores, place(span))
                   : AttendSpan<kCount, false>(span, q, scores, place(span));
      });
      use(span, place(span));
    }
  }

  void Add(int64_t span, float* partials, float* sums) const {
    for (int r = 0; r < count; ++r) {
      if (span < FirstSeen(r) / kSpan || span > LastSeen(r) / kSpan) continue;
      At(sums, r).Add(At(partials, r), span == FirstSeen(r) / kSpan, op_.value_dim);
    }
  }

  void Write(float* sums) const {
    Floats nans = {};
    for (int r = 0; r < count; ++r) {
      float* out = Result(r);
      float total = At(sums, r).total;
      if (op_.sinks) total += Exp(Splat(op_.sinks[Head(r)] - At(sums, r).peak))[0];
      for (int64_t d = 0; d < op_.value_dim; d += kLanes) {
        Floats result = Load(At(sums, r).mixed + d) / total;
        StoreUpTo(result, out + d, op_.value_dim - d);
        nans += result - result;
      }
    }
    // A weight of zero does not hide a NaN, so one may have spread to a query that cannot see it.
    for (int r = 0; r < count && count > 1 && Sum(nans) != 0; ++r) {
      Queries(op_, sequence.request, sequence.head, first_ + r, 1).AttendToAll();
    }
  }

  void AttendToAll() const {
    thread_local Scratch scratch;
    float *sums = scratch.Get<float>(2 * partials_size()), *partials = sums + partials_size();
    if (next) next->PrefetchRows();
    Attend(
        first_span(), first_span() + num_spans(), [&](int64_t) { return partials; },
        [&](int64_t span, float*) { Add(span, partials, sums); });
    Write(sums);
  }

  const Sequence sequence;
  const int count;
  // Those that the same thread is likely to take next, of this KV head and of another.
  const Queries *next = nullptr, *next_head = nullptr;

 private:
  uint32_t Group() const { return op_.heads / op_.kv_heads; }
  int64_t Token(int r) const { return sequence.first_token + uint32_t(first_ + r) / Group(); }
  int64_t Head(int r) const { return sequence.head * Group() + uint32_t(first_ + r) % Group(); }
  int64_t Position(int r) const { return sequence.first_position + uint32_t(first_ + r) / Group(); }
  int64_t LastSeen(int r) const {
    bool is_mutual = op_.first_mutual <= sequence.request && sequence.request < op_.end_mutual;
    return is_mutual ? sequence.first_position + sequence.tokens - 1 : Position(r);
  }
  int64_t FirstSeen(int r) const {
    return op_.window > 0 ? std::max<int64_t>(Position(r) + 1 - op_.window, 0) : 0;
  }
  float* Result(int r) const { return op_.out + (Token(r) * op_.heads + Head(r)) * op_.value_dim; }
  Partial At(float* partials, int r) const {
    return Partial(partials + r * Partial::Size(op_.value_dim));
  }

  int64_t FirstTile() const { return FirstSeen(0) / kKeyTile * kKeyTile; }

  // Adds `tiles` from `position` on, where the next head's positions follow this one's.
  void ListUpcoming(int64_t position, int64_t tiles, Upcoming& upcoming) const {
    int64_t end = RoundUp(LastSeen(count - 1) + 1, kKeyTile);
    for (; tiles > 0 && position < end; --tiles, position += kKeyTile)
      upcoming.Add(sequence, position);
    if (tiles > 0 && next_head)
      next_head->ListUpcoming(next_head->FirstTile() + position - end, tiles, upcoming);
  }

  // A prompt's queries and results lie far apart, so each is a miss that arithmetic can hide.
  void PrefetchRows() const {
    for (int r = 0; r < count; ++r) {
      for (int64_t at = 0; at < 4 * op_.head_dim; at += kCacheLine) {
        Prefetch(op_.q.data + Token(r) * op_.q.stride + Head(r) * op_.head_dim, at);
        Prefetch(Result(r), at);
      }
    }
  }

  template <int kCount, bool kFetches>
  void AttendSpan(int64_t span, const float* q, float* scores, float* partials) const {
    constexpr int kChunk = kVectors<kCount> * kLanes;
    int64_t head_dim = op_.head_dim, last = LastSeen(kCount - 1);
    int64_t begin = std::max(span * kSpan, FirstTile());
    int64_t end = std::min((span + 1) * kSpan, last + 1);
    Upcoming upcoming(head_dim);
    if (kFetches) ListUpcoming(begin + kSpan, CeilDiv(end - begin, kKeyTile), upcoming);
    op_.is_latent ? ScoreLatent<kCount>(sequence, q, head_dim, begin, end, scores)
                  : Score<kCount, kFetches>(sequence, q, head_dim, begin, end, scores, upcoming);
    for (int r = 0; r < kCount; ++r) {
      Exponentiate(scores + r * kScoreStride, end - begin, FirstSeen(r) - begin,
                   LastSeen(r) - begin, op_.scale, op_.soft_cap, At(partials, r));
    }
    for (int64_t at = begin, length; at < end; at += length) {
      length =
          std::min<int64_t>(op_.block_size - uint32_t(at) % uint32_t(op_.block_size), end - at);
      const uint16_t* values = sequence.values(at);
      for (int64_t d = 0, left = op_.value_dim; left > 0; d += kChunk, left -= kChunk) {
        auto mix = left >= kChunk ? Mix<kCount, kFetches, true> : Mix<kCount, false, false>;
        mix(values + d, upcoming, length, head_dim, Partial::Size(op_.value_dim), left,
            scores + at - begin, At(partials, 0).mixed + d, at == begin);
      }
    }
  }

  const Attention& op_;
  const int64_t first_;
};

void Check(const Attention& op) {
  int64_t rows = op.seq_lens.size();
  Require(op.kv_heads > 0 && op.heads % op.kv_heads == 0 && op.block_size > 0 &&
              op.block_size % kKeyTile == 0 && op.rotary_dim % 2 == 0 &&
              op.rotary_dim <= op.head_dim && op.value_dim <= op.head_dim,
          "the heads or the block size do not suit the attention kernel");
  Require(rows > 0 && std::ssize(op.query_starts) == rows + 1 && op.num_requests >= 0 &&
              op.num_requests <= rows && op.query_starts[0] == 0,
          "request_distribution, query_start_loc and seq_lens disagree");
  int64_t pages = op.block_tables.size() / rows;
  for (int64_t r = 0; r < op.num_requests; ++r) {
    int64_t tokens = int64_t(op.query_starts[r + 1]) - op.query_starts[r];
    Require(tokens >= 0 && op.query_starts[r + 1] <= op.tokens, "query_start_loc is out of range");
    Require(op.seq_lens[r] >= tokens && op.seq_lens[r] <= pages * op.block_size,
            "seq_lens is out of range");
    for (int32_t block :
         op.block_tables.subspan(r * pages, CeilDiv(op.seq_lens[r], op.block_size))) {
      Require(block >= 0 && block < op.num_blocks, "block_tables has a block id out of range");
    }
  }
}

// For too few tiles to keep the threads busy: a task is a span, and the last of a tile's adds them
// up.
void AttendBySpan(const Attention& op, std::span<const Queries> tiles) {
  thread_local Scratch scratch;
  std::vector<int64_t> ends = {0};
  std::vector<std::atomic<int64_t>> done(tiles.size());
  for (const Queries& tile : tiles) ends.push_back(ends.back() + tile.num_spans());
  int64_t size = kRows * Partial::Size(op.value_dim);
  float* memory = scratch.Get<float>((ends.back() + tiles.size()) * size);
  ParallelFor(op.threads, ends.back(), [&](int64_t task) {
    int64_t index = std::ranges::upper_bound(ends, task) - ends.begin() - 1;
    const Queries& tile = tiles[index];
    int64_t first = tile.first_span(), own = first + task - ends[index];
    auto place = [&](int64_t span) { return memory + (ends[index] + span - first) * size; };
    tile.Attend(own, own + 1, place, [](int64_t, float*) {});
    if (++done[index] < tile.num_spans()) return;
    float* sums = memory + (ends.back() + index) * size;
    for (int64_t span = first; span < first + tile.num_spans(); ++span)
      tile.Add(span, place(span), sums);
    tile.Write(sums);
  });
}

// Cuts each head's queries into nearly equal tiles of at most `rows`.
std::vector<Queries> MakeTiles(const Attention& op, int rows) {
  std::vector<Queries> tiles;
  for (int64_t request = 0; request < op.num_requests; ++request) {
    int64_t queries = Sequence(op, request, 0).tokens * (op.heads / op.kv_heads);
    for (int64_t i = 0, count = CeilDiv(queries, rows); i < op.kv_heads * count; ++i) {
      int64_t first = queries * (i % count) / count, end = queries * (i % count + 1) / count;
      tiles.emplace_back(op, request, i / count, first, end - first);
    }
  }
  for (int64_t i = std::ssize(tiles) - 1; i > 0; --i) {
    bool shares_head = !tiles[i].is_first();
    tiles[i - 1].next = shares_head ? &tiles[i] : nullptr;
    tiles[i - 1].next_head = shares_head ? tiles[i].next_head : &tiles[i];
  }
  return tiles;
}

}  // namespace

void Run(const Attention& op) {
  Check(op);
  std::vector<Queries> tiles = MakeTiles(op, kRows);
  int64_t heads = op.num_requests * op.kv_heads, spans = 0;
  for (const Queries& tile : tiles) spans += tile.num_spans();
  if (spans < op.threads)
    tiles = MakeTiles(
        op, std::max<int64_t>(tiles.empty() ? 1 : tiles[0].count * spans / op.threads, 1));
  for (int32_t length : op.seq_lens.first(op.num_requests)) {
    bytes_read += (op.is_latent ? 2 : 4) * op.kv_heads * op.head_dim *
                  (op.window > 0 ? std::min<int64_t>(length, op.window) : length);
  }
  bool splits = std::ssize(tiles) < 4 * op.threads && spans > std::ssize(tiles) && op.threads > 1;
  // A head that one task attends to is written by that task. The others are written beforehand.
  auto is_alone = [&](const Queries& tile) {
    return !splits && tile.count == tile.sequence.tokens * (op.heads / op.kv_heads);
  };
  if (!std::ranges::all_of(tiles, is_alone)) {
    ParallelFor(op.threads, heads,
                [&](int64_t i) { WriteKv(op, Sequence(op, i / op.kv_heads, i % op.kv_heads)); });
    if (splits) return AttendBySpan(op, tiles);
    return ParallelFor(op.threads, tiles.size(), [&](int64_t i) { tiles[i].AttendToAll(); });
  }
  ParallelFor(op.threads, tiles.size(), [&](int64_t i) {
    WriteKv(op, tiles[i].sequence);
    tiles[i].AttendToAll();
  });
}

}  // namespace hloserve
