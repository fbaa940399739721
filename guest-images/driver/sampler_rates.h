/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/* The sampler's arithmetic: intervals, buffer sizes and growth. It needs nothing of the kernel. */
#ifndef PERFVISOR_SAMPLER_RATES_H
#define PERFVISOR_SAMPLER_RATES_H

#include "perfvisor_abi.h"

static inline __u64 vsf_divide_up(__u64 dividend, __u64 divisor)
{
	return (dividend + divisor - 1) / divisor;
}

/* Turns a frequency into an interval, or an interval into a frequency. */
static inline __u64 vsf_invert(const struct pv_sampler_information *unit, __u64 value)
{
	return unit->cycles_per_millisecond * 1000ULL / value;
}

static inline __u64 vsf_clamp_interval(const struct pv_sampler_information *unit, __u64 interval)
{
	if (interval < unit->minimum_interval)
		return unit->minimum_interval;
	return interval < unit->maximum_interval ? interval : unit->maximum_interval;
}

/* The interval after the consumer has been throttled. */
static inline __u64 vsf_slower_interval(const struct pv_sampler_information *unit, __u64 interval)
{
	return vsf_clamp_interval(unit, interval + vsf_divide_up(interval, 10));
}

/* How many blocks a new buffer has beyond the least. */
static inline __u64 vsf_extra_blocks(__u64 frequency)
{
	return vsf_divide_up(frequency, 10000);
}

/* The running average after a pass that read @blocks and found that samples were @lost. */
static inline __u64 vsf_average_loss(__u64 average, __u64 lost, __u64 blocks)
{
	return vsf_divide_up(average + lost, blocks + 1);
}

/* How many blocks to add to a buffer of @blocks that has been losing @average samples. */
static inline __u64 vsf_growth(__u64 average, __u64 blocks, __u64 frequency)
{
	static const struct {
		__u64 up_to_ratio, percent, most;
	} steps[] = {
		{ 5, 0, 0 }, { 50, 1, 1 }, { 75, 2, 2 }, { 100, 3, 3 }, { 250, 4, 4 }, { ~0ULL, 5, 8 },
	};
	__u64 ratio = vsf_divide_up(100 * average * blocks, frequency ? frequency : 1);
	__u64 growth;
	int step = 0;

	while (ratio > steps[step].up_to_ratio)
		step++;
	growth = vsf_divide_up(blocks * steps[step].percent, 100);
	return growth < steps[step].most ? growth : steps[step].most;
}

#endif
