// The time that a hollow model's work would take on a real machine. Nothing here is shared with the filter's own model.
// The ledger's `pace` says how many times faster than life the clock runs. At 0, nothing takes any time.
#pragma once

#include <string.h>
#include <time.h>

#include "abi.h"
#include "ledger.h"

typedef struct { double bytes_per_second, operations_per_second; } processor;

// Qwen2.5-Coder-14B touches 8.55 GB for a token, and makes 43.18 a second on an RTX 5060 Ti and 2.89 on the CPU beside it.
// A 3B model reads 8k tokens in 1.1 s on an RTX 4070, and one with 3B at work reads 46 a second on a CPU.
static const processor CARD = {369e9, 47e12}, CPU = {24.7e9, 0.28e12};
// A load is said to take from 4.4 s for 18 GB to 15 s for about half of that. The bus is PCIe 4.0 with eight lanes.
static const double DISK_BYTES_PER_SECOND = 1.5e9, BUS_BYTES_PER_SECOND = 13e9;
// What the host spends between two pieces of work counts towards the next, unless it was idle for this long.
static const double IDLE_SECONDS = 0.05;

// The library is also preloaded into programs that have no ggml.
#pragma weak ggml_graph_n_nodes
#pragma weak ggml_graph_node
#pragma weak ggml_op_name
#pragma weak ggml_nbytes
#pragma weak ggml_nelements
int ggml_graph_n_nodes(void *graph);
tensor *ggml_graph_node(void *graph, int index);

static void spend(double seconds, double speed_up) {
    static double done_at;
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    double now = time.tv_sec + time.tv_nsec / 1e9;
    done_at = (now - done_at > IDLE_SECONDS ? now : done_at) + seconds / speed_up;
    time = (struct timespec){(time_t)done_at, (long)((done_at - (time_t)done_at) * 1e9)};
    while (done_at > now && clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &time, NULL)) {}
}

// Only products and attention count. Each takes as long as reading its matrices or as its arithmetic, whichever is longer.
static double node_seconds(const tensor *node, processor on) {
    const char *op = ggml_op_name(node->op);
    const tensor *first = node->sources[0];
    double bytes = 0, operations = 0;
    if (!strcmp(op, "MUL_MAT") || !strcmp(op, "MUL_MAT_ID")) {
        bytes = ggml_nelements(node) ? ggml_nbytes(first) : 0;
        operations = 2.0 * first->shape[0] * ggml_nelements(node);
    }
    if (!strcmp(op, "MUL_MAT_ID")) {
        double experts_used = node->shape[1] * node->shape[2], experts = first->shape[2];
        if (experts_used < experts) bytes *= experts_used / experts;
    }
    if (!strcmp(op, "FLASH_ATTN_EXT")) {
        bytes = ggml_nbytes(node->sources[1]) + ggml_nbytes(node->sources[2]);
        operations = 4.0 * ggml_nelements(first) * node->sources[1]->shape[1];
    }
    double reading = bytes / on.bytes_per_second, computing = operations / on.operations_per_second;
    return reading > computing ? reading : computing;
}

static void spend_on_bytes(size_t size, double bytes_per_second) {
    double speed_up = size >> 20 ? ledger_read(0, "pace") : 0;
    if (speed_up) spend(size / bytes_per_second, speed_up);
}

void pace_copy(size_t size) { spend_on_bytes(size, BUS_BYTES_PER_SECOND); }

static void pace_graph(void *graph, processor on) {
    double speed_up = ledger_read(0, "pace"), seconds = 0;
    if (!speed_up) return;
    for (int i = ggml_graph_n_nodes(graph); i--;) seconds += node_seconds(ggml_graph_node(graph, i), on);
    spend(seconds, speed_up);
}

// What has spilled is read over the bus.
void pace_card(void *graph, double spilled_share) {
    double byte_seconds = (1 - spilled_share) / CARD.bytes_per_second + spilled_share / BUS_BYTES_PER_SECOND;
    pace_graph(graph, (processor){1 / byte_seconds, CARD.operations_per_second});
}
