// Preloaded for hollow models. llama.cpp maps a model's whole file and has every page read in at once,
// which takes long for gigabytes of holes. Untouched memory reads as the same zeros.
#define _GNU_SOURCE
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "pace.h"

void *mmap(void *address, size_t size, int protection, int flags, int file, off_t offset) {
    if (file < 0 || !(flags & MAP_POPULATE)) return (void *)syscall(SYS_mmap, address, size, protection, flags, file, offset);
    spend_on_bytes(size, DISK_BYTES_PER_SECOND);
    void *zeros = mmap(address, size, protection, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (zeros != MAP_FAILED) madvise(zeros, size, MADV_HUGEPAGE);
    return zeros;
}

// Like the card, the CPU does no arithmetic for the layers of a hollow model.
int ggml_graph_compute(void *graph, void *plan) {
    pace_graph(graph, CPU);
    return 0;
}
