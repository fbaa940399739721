// SPDX-License-Identifier: MIT OR GPL-2.0-only
/* Basic sampling: keeps a CPU's ring of blocks, and turns their entries into perf's samples. */

#include <linux/gfp.h>
#include <linux/pid.h>
#include <linux/pid_namespace.h>
#include <asm/msr.h>

#include "sampler.h"

#define BLOCK_ENTRIES		(PV_SAMPLER_TRAILER_OFFSET / sizeof(struct pv_sampler_basic_entry))
#define THROTTLE_WINDOW_MS	100

static bool add_block(struct vsf_ring *ring, gfp_t flags)
{
	void *block = (void *)get_zeroed_page(flags | __GFP_NOWARN);

	if (!block)
		return false;
	vsf_trailer(block)->state = PV_SAMPLER_STATE_ALERT;
	vsf_ring_append(ring, block);
	return true;
}

/* Gives a CPU that has no ring one of @blocks. After a failure it still has none. */
int vsf_basic_allocate(struct vsf_cpu *cpu, unsigned int blocks)
{
	struct vsf_ring ring;
	int error = vsf_ring_init(&ring, max(blocks, READ_ONCE(vsf_max_blocks)));

	if (error)
		return error;
	while (!error && ring.blocks < blocks)
		error = add_block(&ring, GFP_KERNEL_ACCOUNT | __GFP_NORETRY) ? 0 : -ENOMEM;
	cpu->ring = ring;
	if (error)
		vsf_basic_free(cpu);
	return error;
}

void vsf_basic_free(struct vsf_cpu *cpu)
{
	unsigned int index;

	for (index = 0; index < cpu->ring.blocks; index++)
		free_page((unsigned long)vsf_ring_block(&cpu->ring, index));
	vsf_ring_free_tables(&cpu->ring);
	cpu->wanted_blocks = 0;
	cpu->average_loss = 0;
}

/* Turns the losses so far into a wish for more blocks. Returns whether the ring is to grow. */
bool vsf_basic_plan_growth(struct vsf_cpu *cpu)
{
	u64 frequency = vsf_invert(&cpu->about, vsf_interval(cpu->event));
	unsigned int blocks = cpu->ring.blocks;
	unsigned int wanted = blocks + vsf_growth(cpu->average_loss, blocks, frequency);

	cpu->average_loss = 0;
	cpu->wanted_blocks = min(max(wanted, READ_ONCE(cpu->wanted_blocks)), cpu->ring.capacity);
	return cpu->wanted_blocks > blocks;
}

/* The unit must be disabled. The scheduler's lock may be held, so this cannot even wake kswapd. */
void vsf_basic_grow(struct vsf_cpu *cpu)
{
	unsigned int wanted = min(READ_ONCE(cpu->wanted_blocks), cpu->ring.capacity);

	while (cpu->ring.blocks < wanted && add_block(&cpu->ring, __GFP_HIGH))
		;
}

/* perf's own throttle is not open to modules. This one goes by when the samples were taken. */
static bool throttles(struct vsf_cpu *cpu, const struct pv_sampler_basic_entry *entry)
{
	u64 window = (u64)THROTTLE_WINDOW_MS * cpu->about.cycles_per_millisecond;
	unsigned int allowed = DIV_ROUND_UP(READ_ONCE(vsf_max_rate), MSEC_PER_SEC / THROTTLE_WINDOW_MS);

	if (entry->timestamp - cpu->window_start >= window) {
		cpu->window_start = entry->timestamp;
		cpu->window_samples = 0;
	}
	if (++cpu->window_samples > allowed)
		cpu->is_throttled = true;
	return cpu->is_throttled;
}

/* A global ID as the event's owner sees it. perf gives -1 for a task that has gone. */
static u32 visible_id(struct perf_event *event, u32 id)
{
	struct pid_namespace *namespace = (event->parent ?: event)->ns;
	struct pid *pid;

	if (namespace == &init_pid_ns || !id)
		return id;
	rcu_read_lock();
	pid = find_pid_ns(id, &init_pid_ns);
	id = pid ? pid_nr_ns(pid, namespace) : -1;
	rcu_read_unlock();
	return id;
}

/* When the sample was taken, by the event's clock, so that it sorts rightly among mmap records. */
static u64 sample_time(struct vsf_cpu *cpu, const struct pv_sampler_basic_entry *entry)
{
	s64 age = max_t(s64, rdtsc() - entry->timestamp, 0);

	return cpu->event->clock() -
	       mul_u64_u32_div(age, NSEC_PER_MSEC, cpu->about.cycles_per_millisecond);
}

static void deliver(struct vsf_cpu *cpu, const struct pv_sampler_basic_entry *entry)
{
	struct perf_event *event = cpu->event;
	bool is_user = entry->cpl != 0;
	struct pt_regs registers = {
		.ip = entry->address,
		.cs = is_user ? __USER_CS : __KERNEL_CS,
		.flags = X86_EFLAGS_FIXED,
	};
	struct perf_sample_data data;

	if (event->attr.exclude_host ||
	    (is_user ? event->attr.exclude_user : event->attr.exclude_kernel)) {
		cpu->filtered++;
		return;
	}
	local64_add(entry->cycles, &event->count);
	if (throttles(cpu, entry)) {
		vsf_lose(cpu, 1);
		return;
	}

	perf_sample_data_init(&data, 0, entry->cycles);
	data.tid_entry.pid = visible_id(event, upper_32_bits(entry->parameter));
	data.tid_entry.tid = visible_id(event, lower_32_bits(entry->parameter));
	data.time = sample_time(cpu, entry);
	data.sample_flags |= PERF_SAMPLE_TID | PERF_SAMPLE_TIME;
	/* perf_event_overflow() is not exported. This is what it would call in the end. */
	READ_ONCE(event->overflow_handler)(event, &data, &registers);
	cpu->delivered++;
}

/* Empties a block and hands it back. Returns how many samples it turned away while it was full. */
static u64 consume_block(struct vsf_cpu *cpu, void *block, bool discards)
{
	struct pv_sampler_basic_entry *entries = block;
	unsigned int index;

	for (index = 0; index < BLOCK_ENTRIES && READ_ONCE(entries[index].format); index++) {
		if (discards)
			vsf_lose(cpu, 1);
		else
			deliver(cpu, &entries[index]);
		entries[index].format = 0;
	}
	return xchg(&vsf_trailer(block)->state, PV_SAMPLER_STATE_ALERT) >>
	       PV_SAMPLER_STATE_LOST_SHIFT;
}

/* Reads the full blocks, and once the unit @has_stopped, also the one that it was filling. */
void vsf_basic_collect(struct vsf_cpu *cpu, bool has_stopped)
{
	unsigned int blocks_read;
	u64 lost = 0;

	/* The device goes on sampling meanwhile, so only the count ends this for sure. */
	for (blocks_read = 0; blocks_read < cpu->ring.blocks; blocks_read++) {
		void *block = vsf_ring_block(&cpu->ring, cpu->next_block);

		if (!(smp_load_acquire(&vsf_trailer(block)->state) & PV_SAMPLER_STATE_FULL)) {
			if (has_stopped)
				consume_block(cpu, block, vsf_options(cpu->event) & VSF_FULL_BLOCKS);
			break;
		}
		lost += consume_block(cpu, block, false);
		cpu->next_block = (cpu->next_block + 1) % cpu->ring.blocks;
	}
	if (lost) {
		vsf_lose(cpu, lost);
		cpu->average_loss = vsf_average_loss(cpu->average_loss, lost, blocks_read);
	}
}
