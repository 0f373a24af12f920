#pragma once

// What an emulated kernel sees of the thread that runs it.
struct Coordinate {
  unsigned x;
};

extern "C" {
extern Coordinate threadIdx, blockIdx, blockDim, gridDim;
extern double (*emulated_shared_memory)[];

void __syncthreads();
void emulated_sleep();
void emulated_start_copy(void* to, const void* from, int bytes);
void emulated_end_batch();
void emulated_await_batches(unsigned latest);
unsigned long long emulated_shuffle(unsigned members, unsigned long long value, int distance);
}
