// SPDX-License-Identifier: MIT OR GPL-2.0-only
/*
 * Diagnostic sampling: the device writes straight into the event's AUX buffer, a block to a page.
 *
 * The device is lent a run of the free pages. The page after them is marked full, so that it stops
 * there and counts its losses where the reader is not looking. The reader can write to every page,
 * so nothing that is read from one may lead outside the run.
 */

#include <linux/slab.h>

#include "sampler.h"

struct sample {
	struct pv_sampler_basic_entry basic;
	struct pv_sampler_diagnostic_entry diagnostic;
};

#define BLOCK_SAMPLES	(PV_SAMPLER_TRAILER_OFFSET / sizeof(struct sample))
/* How many times larger the buffer's limits are than those of a basic one. */
#define SIZE_FACTOR	DIV_ROUND_UP(sizeof(struct pv_sampler_diagnostic_entry), \
				     sizeof(struct pv_sampler_basic_entry))
/* Each block that is lent costs a little at every task switch. */
#define LONGEST_RUN	128U

void *vsf_aux_setup(struct perf_event *event, void **pages, int count, bool overwrites)
{
	struct vsf_ring *ring;
	int index;

	if (!(vsf_options(event) & VSF_DIAGNOSTIC) || overwrites ||
	    count < SIZE_FACTOR * READ_ONCE(vsf_min_blocks) ||
	    count > SIZE_FACTOR * READ_ONCE(vsf_max_blocks))
		return NULL;
	ring = kmalloc(sizeof(*ring), GFP_KERNEL);
	if (!ring || vsf_ring_init(ring, count)) {
		kfree(ring);
		return NULL;
	}
	for (index = 0; index < count; index++)
		vsf_ring_append(ring, pages[index]);
	return ring;
}

void vsf_aux_free(void *ring)
{
	vsf_ring_free_tables(ring);
	kfree(ring);
}

static void *run_block(struct vsf_cpu *cpu, unsigned int index)
{
	return vsf_ring_block(perf_get_aux(&cpu->aux), (cpu->aux.head >> PAGE_SHIFT) + index);
}

/* Lends the device a run of blocks, and aims @controls at it. */
int vsf_aux_begin(struct vsf_cpu *cpu, struct pv_sampler_controls *controls)
{
	struct vsf_ring *ring = perf_aux_output_begin(&cpu->aux, cpu->event);
	unsigned int free_pages, index;

	if (!ring)
		return -EINVAL;
	/* perf keeps one byte back, to tell a full buffer from an empty one. */
	free_pages = (cpu->aux.size + 1) >> PAGE_SHIFT;
	if (free_pages < 2) {
		/* This tells the reader, and disables the event until the reader enables it. */
		perf_aux_output_flag(&cpu->aux, PERF_AUX_FLAG_TRUNCATED);
		perf_aux_output_end(&cpu->aux, 0);
		return -ENOMEM;
	}

	cpu->aux_blocks = min(free_pages - 1, LONGEST_RUN);
	for (index = 0; index < cpu->aux_blocks; index++)
		vsf_trailer(run_block(cpu, index))->state = 0;
	vsf_trailer(run_block(cpu, (cpu->aux_blocks - 1) / 2))->state = PV_SAMPLER_STATE_ALERT;
	vsf_trailer(run_block(cpu, cpu->aux_blocks))->state = PV_SAMPLER_STATE_FULL;
	vsf_ring_aim(ring, cpu->aux.head >> PAGE_SHIFT, controls);
	return 0;
}

static void count_samples(struct vsf_cpu *cpu, const struct sample *samples, unsigned int count)
{
	cpu->delivered += count;
	while (count--)
		local64_add(samples[count].basic.cycles, &cpu->event->count);
}

/* Hands the reader what the device wrote before it stopped at @data_entry. */
void vsf_aux_end(struct vsf_cpu *cpu, u64 data_entry)
{
	unsigned int leftover = offset_in_page(data_entry) / sizeof(struct sample);
	unsigned int filled = 0;
	struct sample *last;

	while (filled < cpu->aux_blocks &&
	       (vsf_trailer(run_block(cpu, filled))->state & PV_SAMPLER_STATE_FULL))
		count_samples(cpu, run_block(cpu, filled++), BLOCK_SAMPLES);

	last = run_block(cpu, filled);
	if (filled == cpu->aux_blocks) {
		vsf_lose(cpu, vsf_trailer(last)->state >> PV_SAMPLER_STATE_LOST_SHIFT);
	} else if (vsf_options(cpu->event) & VSF_FULL_BLOCKS) {
		vsf_lose(cpu, leftover);
	} else if (leftover) {
		count_samples(cpu, last, leftover);
		memset(&last[leftover], 0, PAGE_SIZE - leftover * sizeof(*last));
		vsf_trailer(last)->basic_size = sizeof(last->basic);
		vsf_trailer(last)->diagnostic_size = sizeof(last->diagnostic);
		filled++;
	}
	perf_aux_output_end(&cpu->aux, (unsigned long)filled << PAGE_SHIFT);
}
