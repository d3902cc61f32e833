// Runs CUDA kernels on the host, a thread at a time. `kernels.py` writes the two included files.
//
// A request is 64-bit numbers: the kernel, the grid, the block, and then each argument. A scalar is
// its value. An array is its size and its bytes, which get an allocation of exactly that size, so
// that AddressSanitizer sees any step outside. The reply is the bytes of each array that is not
// const, and one more byte.

#include <cstdio>
#include <cstdlib>
#include <sanitizer/asan_interface.h>
#include <type_traits>
#include <vector>

#define __global__
#define __device__
#define __forceinline__ inline

static struct { unsigned x; } blockIdx, blockDim, threadIdx;

static void atomicXor(unsigned* target, unsigned value) { *target ^= value; }

#include "kernels.cu"

struct Buffer { void* bytes; i64 size; bool output; };
static std::vector<Buffer> buffers;

static void receive(void* into, i64 size) {
  if ((i64)fread(into, 1, size, stdin) != size) exit(0);
}

template <class T> static T argument() {
  i64 number;
  receive(&number, 8);
  if constexpr (std::is_pointer_v<T>) {
    void* bytes = malloc(number);
    if (!number) ASAN_POISON_MEMORY_REGION(bytes, 1);  // ASan rounds an empty allocation up.
    receive(bytes, number);
    buffers.push_back({bytes, number, !std::is_const_v<std::remove_pointer_t<T>>});
    return (T)bytes;
  } else {
    return number;
  }
}

template <class... T> struct Launch {
  // Braces evaluate the arguments in order.
  Launch(void (*kernel)(T...), i64 grid, i64 block, T... arguments) {
    blockDim.x = block;
    // Backwards, so that a kernel which counts on the order of its threads goes wrong.
    for (blockIdx.x = grid; blockIdx.x--;)
      for (threadIdx.x = block; threadIdx.x--;) kernel(arguments...);
  }
};

template <class... T> static void run(void (*kernel)(T...)) {
  Launch<T...>{kernel, argument<i64>(), argument<i64>(), argument<T>()...};
}

int main() {
  for (;;) {
    switch (argument<i64>()) {
#include "dispatch.inc"
    }
    for (const Buffer& buffer : buffers) {
      if (buffer.output) fwrite(buffer.bytes, 1, buffer.size, stdout);
      free(buffer.bytes);
    }
    buffers.clear();
    putchar('.');
    fflush(stdout);
  }
}
