/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/*
 * What the parts of the perf PMU "vsf" share.
 *
 * The device writes a CPU's samples between two of that CPU's own instructions, as an NMI would.
 * Everything that touches a running event does so on its CPU, with interrupts off.
 */
#ifndef PERFVISOR_SAMPLER_H
#define PERFVISOR_SAMPLER_H

#include <linux/perf_event.h>

#include "perfvisor.h"
#include "sampler_rates.h"

/* Blocks, and the linked tables that make a ring of them. */
struct vsf_ring {
	u64 *tables;
	unsigned int capacity;
	unsigned int blocks;
};

struct vsf_cpu {
	u32 unit;
	u16 vector;
	/* Only its limits and its rate are read, and those never change. */
	struct pv_sampler_information about;
	/* The running task, which the device copies into each entry. */
	u64 *task_ids;
	struct perf_event *event;

	/* Basic sampling: the ring, the size it is to grow to, and the next block to read. */
	struct vsf_ring ring;
	unsigned int wanted_blocks;
	unsigned int next_block;
	u64 average_loss;
	/* The throttle's window: the TSC when it opened, and the samples delivered since. */
	u64 window_start;
	unsigned int window_samples;
	bool is_throttled;

	/* Diagnostic sampling: the AUX buffer, and how many of its blocks the device may fill. */
	struct perf_output_handle aux;
	unsigned int aux_blocks;

	/* What became of the samples since the device was reserved. */
	u64 delivered;
	u64 filtered;
	u64 lost;
};

DECLARE_PER_CPU(struct vsf_cpu, vsf_cpus);

/* An event's options and its interval in cycles, in fields that perf leaves to the PMU. */
#define VSF_DIAGNOSTIC		BIT(0)
#define VSF_FULL_BLOCKS		BIT(1)
#define VSF_BY_FREQUENCY	BIT(2)
#define vsf_options(event)	((event)->hw.config)
#define vsf_interval(event)	((event)->hw.event_base)

static inline struct pv_sampler_trailer *vsf_trailer(void *block)
{
	return block + PV_SAMPLER_TRAILER_OFFSET;
}

/* Counts samples as lost, where read() reports them under PERF_FORMAT_LOST. */
static inline void vsf_lose(struct vsf_cpu *cpu, u64 samples)
{
	struct perf_event *owner = cpu->event->parent ?: cpu->event;

	cpu->lost += samples;
	atomic64_add(samples, &owner->lost_samples);
}

/* sampler.c */
int vsf_query(const struct vsf_cpu *cpu, struct pv_sampler_information *about);

/* sampler_sysfs.c */
extern unsigned int vsf_min_blocks, vsf_max_blocks, vsf_max_rate;
extern const struct attribute_group *vsf_groups[];
void vsf_list_events(u32 authorised);

/* sampler_ring.c */
int vsf_ring_init(struct vsf_ring *ring, unsigned int capacity);
void vsf_ring_free_tables(struct vsf_ring *ring);
void vsf_ring_append(struct vsf_ring *ring, void *block);
void *vsf_ring_block(const struct vsf_ring *ring, unsigned int index);
void vsf_ring_aim(const struct vsf_ring *ring, unsigned int index,
		  struct pv_sampler_controls *controls);

/* sampler_basic.c */
int vsf_basic_allocate(struct vsf_cpu *cpu, unsigned int blocks);
void vsf_basic_free(struct vsf_cpu *cpu);
bool vsf_basic_plan_growth(struct vsf_cpu *cpu);
void vsf_basic_grow(struct vsf_cpu *cpu);
void vsf_basic_collect(struct vsf_cpu *cpu, bool has_stopped);

/* sampler_aux.c */
void *vsf_aux_setup(struct perf_event *event, void **pages, int count, bool overwrites);
void vsf_aux_free(void *ring);
int vsf_aux_begin(struct vsf_cpu *cpu, struct pv_sampler_controls *controls);
void vsf_aux_end(struct vsf_cpu *cpu, u64 data_entry);

#endif
