// The kernels that turn stored RecordIO chunks into columns.
//
// Each thread works alone, with no barrier, shared memory or warp intrinsic, and nothing is
// included. So NVRTC needs no headers, and the tests can run this same text on the host under
// sanitizers. Every position that comes from a file is held against its buffer before use. A
// kernel only accepts or flags: it may flag what the CPU accepts, but never the reverse.
//
// CuPy does not check argument types, so every scalar is an i64. The first is the number of threads.

typedef unsigned char u8;
typedef unsigned int u32;
typedef long long i64;
typedef unsigned long long u64;

#define KERNEL extern "C" __global__ void
#define HELPER static __device__ __forceinline__
#define THREAD(i, threads)                                   \
  const i64 i = (i64)blockIdx.x * blockDim.x + threadIdx.x;  \
  if (i >= threads) return

// gpu.py defines BLOCK_BYTES, MAX_RATIO, MAX_EMPTY_ELEMENTS, CRC_PIECE and GATHER_PIECE.

enum { BODY_AS_IS, BODY_SNAPPY, NO_BLOCK };
// The rows of the table of blocks. chunks.py unpacks them in this order.
enum { BLOCK_AT, BLOCK_SIZE, BLOCK_KIND, BLOCK_PLACE, BLOCK_INFLATED, BLOCK_CHECKSUM };

HELPER bool inside(i64 start, i64 size, i64 total) {
  return start >= 0 && size >= 0 && start <= total && size <= total - start;
}

HELPER u64 little(const u8* at, int bytes) {
  u64 value = 0;
  for (int k = 0; k < bytes; k++) value |= (u64)at[k] << 8 * k;
  return value;
}

HELPER u64 big(const u8* at, int bytes) {
  u64 value = 0;
  for (int k = 0; k < bytes; k++) value = value << 8 | at[k];
  return value;
}

// Reads a varint of up to 5 bytes and steps over it. Returns -1 if there is none before `stop`.
HELPER i64 varint(const u8* data, i64& at, i64 stop) {
  i64 value = 0;
  for (int shift = 0; shift < 35 && at < stop; shift += 7) {
    const u8 byte = data[at++];
    value |= (i64)(byte & 0x7F) << shift;
    if (byte < 0x80) return value;
  }
  return -1;
}

// The last of `count` ranges whose offset is at most `position`.
HELPER i64 owner(const i64* offsets, i64 count, i64 position) {
  i64 low = 0, high = count;
  while (high - low > 1) {
    const i64 middle = (low + high) / 2;
    if (offsets[middle] <= position) low = middle; else high = middle;
  }
  return low;
}

// Loads 8 bytes before it stores any, so that the loads wait for memory together.
HELPER void copy(u8* into, const u8* from, i64 size) {
  for (i64 done = 0; done < size; done += 8) {
    u8 held[8];
    for (int k = 0; k < 8; k++) held[k] = done + k < size ? from[done + k] : 0;
    for (int k = 0; k < 8; k++) if (done + k < size) into[done + k] = held[k];
  }
}

// The product of two polynomials modulo a CRC's, all with their bits reflected.
HELPER u32 multiply(u32 a, u32 b, u32 polynomial) {
  u32 product = 0;
  for (; a; a <<= 1) {
    if (a >> 31) product ^= b;
    b = b >> 1 ^ (b & 1 ? polynomial : 0);
  }
  return product;
}

// A thread a piece of a range. CRC(a + b) is CRC(a) * x^(8 * len(b)) + CRC(b), so each thread moves
// its own CRC past the bytes that follow, and adds it to `sums`, which start as zeros.
// `table` is 8 rows of 256 for slicing by 8, and then x^(8 * 2^k) for each k below 64.
KERNEL checksum(i64 threads, const u8* data, i64 data_size, const i64* starts, const i64* sizes,
                const i64* first_pieces, i64 ranges, const u32* table, u32* sums) {
  THREAD(i, threads);
  const i64 range = owner(first_pieces, ranges, i), size = sizes[range];
  const i64 skip = (i - first_pieces[range]) * CRC_PIECE;
  if (!inside(starts[range], size, data_size) || skip >= size) return;
  i64 left = size - skip < CRC_PIECE ? size - skip : CRC_PIECE;
  i64 after = size - skip - left;
  const u8* at = data + starts[range] + skip;
  u32 crc = ~0u;
  for (; left && (u64)at % 8; left--) crc = table[(crc ^ *at++) & 0xFF] ^ crc >> 8;
  for (; left >= 8; left -= 8, at += 8) {
    const u64 word = *(const u64*)at ^ crc;
    crc = 0;
    for (int k = 0; k < 8; k++) crc ^= table[(7 - k) * 256 + (word >> 8 * k & 0xFF)];
  }
  for (; left; left--) crc = table[(crc ^ *at++) & 0xFF] ^ crc >> 8;
  crc = ~crc;
  const u32 polynomial = table[0x80];
  for (int k = 0; after; k++, after >>= 1)
    if (after & 1) crc = multiply(crc, table[8 * 256 + k], polynomial);
  atomicXor(sums + range, crc);
}

// A thread a piece of `out`, which joins the ranges that have these `starts` and `offsets`.
// A byte outside `data` reads as 0.
KERNEL gather(i64 threads, const u8* data, i64 data_size, const i64* starts, const i64* offsets,
              i64 ranges, u8* out, i64 out_size) {
  THREAD(i, threads);
  i64 place = i * GATHER_PIECE;
  const i64 stop = place + GATHER_PIECE < out_size ? place + GATHER_PIECE : out_size;
  while (place < stop) {
    const i64 range = owner(offsets, ranges, place), skip = place - offsets[range];
    const i64 size = (offsets[range + 1] < stop ? offsets[range + 1] : stop) - place;
    if (size <= 0) return;
    if (skip < 0 || !inside(starts[range], skip + size, data_size)) {
      for (i64 k = 0; k < size; k++) out[place + k] = 0;
    } else if (size == GATHER_PIECE && (u64)(out + place) % 8 == 0) {
      const u8* from = data + starts[range] + skip;
      for (int k = 0; k < GATHER_PIECE; k += 8) *(u64*)(out + place + k) = little(from + k, 8);
    } else {
      copy(out + place, data + starts[range] + skip, size);
    }
    place += size;
  }
}

// A thread a chunk: follows the block headers, and gives the number of blocks, or -1 to flag the
// chunk, and their inflated size. Run with a `width` of 0 to learn those, and then again to fill
// `table` from column `firsts[i]` on. An uncompressed chunk counts as blocks with no headers.
KERNEL find_blocks(i64 threads, const u8* stored, i64 stored_size, const i64* starts,
                   const i64* sizes, const i64* snappy, const i64* firsts, const i64* places,
                   i64* table, i64 width, i64* counts, i64* totals) {
  THREAD(i, threads);
  counts[i] = -1;
  totals[i] = 0;
  if (!inside(starts[i], sizes[i], stored_size)) return;
  i64 at = starts[i], count = 0, total = 0;
  const i64 stop = at + sizes[i];
  if (snappy[i]) {
    if (stop - at < 7 || big(stored + at, 7) != 0x736E6170707900) return;  // "snappy\0"
    at += 7;
  }
  while (at < stop) {
    i64 body = at, kind = NO_BLOCK, sum = 0;
    i64 size = stop - at < BLOCK_BYTES ? stop - at : BLOCK_BYTES;
    if (snappy[i]) {
      if (stop - at < 7) return;
      body = at + 7;
      kind = stored[at];
      size = big(stored + at + 1, 2);
      sum = big(stored + at + 3, 4);
      if (kind > BODY_SNAPPY || !size || size > BLOCK_BYTES || size > stop - body) return;
    }
    i64 inflated = size, elements = body;
    if (kind == BODY_SNAPPY) inflated = varint(stored, elements, body + size);
    if (inflated <= 0 || inflated > size * MAX_RATIO) return;
    if (inside(firsts[i] + count, 1, width)) {
      i64* column = table + firsts[i] + count;
      column[BLOCK_AT * width] = at;
      column[BLOCK_SIZE * width] = size;
      column[BLOCK_KIND * width] = kind;
      column[BLOCK_PLACE * width] = places[i] + total;
      column[BLOCK_INFLATED * width] = inflated;
      // Take off the mask, which leaves the plain CRC-32C.
      const u32 turned = (u32)sum - 0xA282EAD8u;
      column[BLOCK_CHECKSUM * width] = kind == NO_BLOCK ? -1 : (i64)(turned << 15 | turned >> 17);
    }
    count++;
    total += inflated;
    at = body + size;
  }
  counts[i] = count;
  totals[i] = total;
}

// Whether `body` is a raw Snappy block of exactly `inflated` bytes, which are then in `out`.
HELPER bool unsnap(const u8* body, i64 size, u8* out, i64 inflated) {
  i64 at = 0, fill = 0;
  if (varint(body, at, size) != inflated) return false;
  while (at < size) {
    const int tag = body[at++], kind = tag & 3;
    i64 length = (tag >> 2) + 1;
    if (!kind) {
      if (length > 60) {
        const int bytes = (int)length - 60;
        if (bytes > size - at) return false;
        length = (i64)little(body + at, bytes) + 1;
        at += bytes;
      }
      if (length > size - at || length > inflated - fill) return false;
      copy(out + fill, body + at, length);
      at += length;
    } else {
      const int bytes = kind == 3 ? 4 : kind;
      if (bytes > size - at) return false;
      i64 back = little(body + at, bytes);
      at += bytes;
      if (kind == 1) {
        back |= tag >> 5 << 8;
        length = (tag >> 2 & 7) + 4;
      }
      if (!back || back > fill || length > inflated - fill) return false;
      // A copy that overlaps itself repeats its first `back` bytes, and so can double each time.
      for (i64 done = 0, step = back; done < length; done += step, step *= 2)
        copy(out + fill + done, out + fill - back, step < length - done ? step : length - done);
    }
    fill += length;
  }
  return fill == inflated;
}

// A thread a column of the table of blocks.
KERNEL inflate(i64 threads, const u8* stored, i64 stored_size, const i64* table, u8* out,
               i64 out_size, u8* flagged) {
  THREAD(i, threads);
  const i64* column = table + i;
  const i64 kind = column[BLOCK_KIND * threads], size = column[BLOCK_SIZE * threads];
  const i64 body = column[BLOCK_AT * threads] + (kind == NO_BLOCK ? 0 : 7);
  const i64 place = column[BLOCK_PLACE * threads], inflated = column[BLOCK_INFLATED * threads];
  flagged[i] = 1;
  if (!inside(body, size, stored_size) || !inside(place, inflated, out_size)) return;
  if (kind == BODY_SNAPPY) {
    flagged[i] = !unsnap(stored + body, size, out + place, inflated);
  } else if (size == inflated) {
    copy(out + place, stored + body, size);
    flagged[i] = 0;
  }
}

// A thread a chunk: follows the lengths of the records `firsts[i]:firsts[i + 1]`, which must fill
// `data[places[i]:places[i + 1]]`. A record's range includes its length.
KERNEL frame(i64 threads, const u8* data, i64 data_size, const i64* places, const i64* firsts,
             i64* starts, i64* stops, i64 records, u8* flagged) {
  THREAD(i, threads);
  i64 at = places[i];
  const i64 stop = places[i + 1];
  flagged[i] = 1;
  if (!inside(at, stop - at, data_size)) return;
  if (!inside(firsts[i], firsts[i + 1] - firsts[i], records)) return;
  for (i64 record = firsts[i]; record < firsts[i + 1]; record++) {
    if (stop - at < 4 || (i64)little(data + at, 4) > stop - at - 4) return;
    starts[record] = at;
    stops[record] = at += 4 + little(data + at, 4);
  }
  flagged[i] = at != stop;
}

// A thread a record: flags it unless it has the `schema`, encoded exactly as Paddle would.
// `schema` has a dtype id, an item size, a rank and a level count for each field. If `fill` is set,
// `table` gets a column a record: for each field, a start and a size for each level, the dims, and
// the start and size of the elements.
KERNEL parse(i64 threads, const u8* data, i64 data_size, const i64* starts, const i64* stops,
             const i64* schema, i64 fields, i64* table, i64 fill, u8* flagged) {
  THREAD(i, threads);
  i64 at = starts[i], slot = i;
  const i64 stop = stops[i];
  auto put = [&](i64 value) {
    if (fill) table[slot] = value;
    slot += threads;
  };
  flagged[i] = 1;
  if (!inside(at, stop - at, data_size) || stop - at < 8) return;
  if ((i64)little(data + at + 4, 4) != fields) return;
  at += 8;
  for (const i64* type = schema; type < schema + 4 * fields; type += 4) {
    const i64 dtype = type[0], itemsize = type[1], rank = type[2], levels = type[3];
    if (stop - at < 12 || little(data + at, 4) || little(data + at + 4, 8) != (u64)levels) return;
    at += 12;
    for (i64 level = 0; level < levels; level++) {
      if (stop - at < 8) return;
      const u64 size = little(data + at, 8);
      at += 8;
      if (size % 8 || size > (u64)(stop - at)) return;
      put(at);
      put(size);
      at += size;
    }
    if (stop - at < 8 || little(data + at, 4)) return;
    const i64 desc_size = little(data + at + 4, 4);
    at += 8;
    if (desc_size < 2 || desc_size > stop - at) return;
    const i64 desc_stop = at + desc_size;
    if (data[at] != 0x08 || data[at + 1] != dtype) return;
    at += 2;
    i64 elements = 1;  // Of the dims that are not 0.
    bool empty = false;
    for (i64 axis = 0; axis < rank; axis++) {
      if (at == desc_stop || data[at++] != 0x10) return;
      const i64 first = at, dim = varint(data, at, desc_stop);
      if (dim < 0 || (at - first > 1 && !data[at - 1])) return;
      // No record holds more than 2^32 elements, and this keeps the product from overflowing.
      if (dim > 1 && elements > 1 && dim > (1LL << 32) / elements) return;
      if (dim) elements *= dim; else empty = true;
      put(dim);
    }
    if (at != desc_stop || (empty && elements > MAX_EMPTY_ELEMENTS)) return;
    const i64 size = empty ? 0 : elements * itemsize;
    if (size > stop - at) return;
    put(at);
    put(size);
    at += size;
  }
  flagged[i] = at != stop;
}
