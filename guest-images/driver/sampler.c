// SPDX-License-Identifier: MIT OR GPL-2.0-only
/* The perf PMU "vsf": creates the sampler's events, and places them on the CPUs. */

#include <linux/capability.h>
#include <linux/interrupt.h>
#include <linux/module.h>
#include <linux/mutex.h>
#include <linux/slab.h>
#include <linux/tracepoint.h>

#include "sampler.h"

/* An entry has no call chain, branch stack or pt_regs, and it is read long after its moment. */
#define UNSUPPORTED_SAMPLE_TYPES \
	(PERF_SAMPLE_BRANCH_STACK | PERF_SAMPLE_CALLCHAIN | PERF_SAMPLE_REGS_USER | \
	 PERF_SAMPLE_REGS_INTR | PERF_SAMPLE_STACK_USER | PERF_SAMPLE_READ | PERF_SAMPLE_CGROUP | \
	 PERF_SAMPLE_CODE_PAGE_SIZE)

static struct pv_device *sampler;
static struct tracepoint *task_switch;
DEFINE_PER_CPU(struct vsf_cpu, vsf_cpus);

/* Covers the count of events, the reservation, and whether each CPU has a ring. */
static DEFINE_MUTEX(reservation_lock);
static unsigned int event_count;

int vsf_query(const struct vsf_cpu *cpu, struct pv_sampler_information *about)
{
	*about = (struct pv_sampler_information){};
	return pv_call(sampler, PV_SAMPLER_OP_QUERY, cpu->unit, about, sizeof(*about));
}

static int set_controls(const struct vsf_cpu *cpu, struct pv_sampler_controls controls)
{
	return pv_call(sampler, PV_SAMPLER_OP_SET_CONTROLS, cpu->unit, &controls, sizeof(controls));
}

static void note_task(struct task_struct *task)
{
	WRITE_ONCE(*this_cpu_ptr(&vsf_cpus)->task_ids, (u64)task->tgid << 32 | task->pid);
}

static void note_task_switch(void *unused, bool preempts, struct task_struct *previous,
			     struct task_struct *next, unsigned int previous_state)
{
	note_task(next);
}

static int take_reference(void)
{
	int error, index;

	if (!event_count) {
		error = pv_call(sampler, PV_SAMPLER_OP_RESERVE, 0, NULL, 0);
		if (error)
			return error;
		error = tracepoint_probe_register(task_switch, note_task_switch, NULL);
		if (error) {
			pv_call(sampler, PV_SAMPLER_OP_RELEASE, 0, NULL, 0);
			return error;
		}
		for_each_present_cpu(index) {
			struct vsf_cpu *cpu = per_cpu_ptr(&vsf_cpus, index);

			cpu->delivered = cpu->filtered = cpu->lost = 0;
		}
	}
	event_count++;
	return 0;
}

static void drop_reference(void)
{
	int index;

	if (--event_count)
		return;
	/* The device lets go of the blocks before they are freed. */
	pv_call(sampler, PV_SAMPLER_OP_RELEASE, 0, NULL, 0);
	tracepoint_probe_unregister(task_switch, note_task_switch, NULL);
	for_each_present_cpu(index)
		vsf_basic_free(per_cpu_ptr(&vsf_cpus, index));
}

/* Gives the event's CPUs their rings: all of them, or none that did not have one. */
static int allocate_rings(struct perf_event *event, u64 frequency)
{
	const struct cpumask *targets = event->cpu < 0 ? cpu_present_mask : cpumask_of(event->cpu);
	unsigned int blocks = min_t(u64, READ_ONCE(vsf_min_blocks) + vsf_extra_blocks(frequency),
				    READ_ONCE(vsf_max_blocks));
	cpumask_var_t fresh;
	int index, error = 0;

	if (!zalloc_cpumask_var(&fresh, GFP_KERNEL))
		return -ENOMEM;
	for_each_cpu(index, targets) {
		struct vsf_cpu *cpu = per_cpu_ptr(&vsf_cpus, index);

		if (!error && !cpu->ring.blocks) {
			error = vsf_basic_allocate(cpu, blocks);
			cpumask_set_cpu(index, fresh);
		}
	}
	for_each_cpu(index, targets) {
		struct vsf_cpu *cpu = per_cpu_ptr(&vsf_cpus, index);

		if (!error && blocks > READ_ONCE(cpu->wanted_blocks))
			WRITE_ONCE(cpu->wanted_blocks, blocks);
		else if (error && cpumask_test_cpu(index, fresh))
			vsf_basic_free(cpu);
	}
	free_cpumask_var(fresh);
	return error;
}

/* Works out the interval for a frequency or a period, whichever the event was made with. */
static int set_rate(struct perf_event *event, const struct pv_sampler_information *about, u64 value)
{
	bool is_frequency = vsf_options(event) & VSF_BY_FREQUENCY;
	u64 interval;

	if (!value)
		return -EINVAL;
	interval = vsf_clamp_interval(about, is_frequency ? vsf_invert(about, value) : value);
	/* perf has already held a frequency against its own limit. */
	if (!is_frequency && vsf_invert(about, interval) > READ_ONCE(vsf_max_rate))
		return -EINVAL;
	WRITE_ONCE(vsf_interval(event), interval);
	return 0;
}

/* The unit that speaks for an event. */
static struct vsf_cpu *home_of(struct perf_event *event)
{
	return per_cpu_ptr(&vsf_cpus, event->cpu < 0 ? raw_smp_processor_id() : event->cpu);
}

static int prepare_event(struct perf_event *event)
{
	bool is_diagnostic = vsf_options(event) & VSF_DIAGNOSTIC;
	struct pv_sampler_information about;
	int error = vsf_query(home_of(event), &about);

	if (error)
		return error;
	if (!(about.authorised & PV_SAMPLER_BASIC))
		return -ENOENT;
	if (about.error)
		return -EBUSY;
	if (is_diagnostic && !(about.authorised & PV_SAMPLER_DIAGNOSTIC))
		return -EPERM;
	/* Whole blocks cannot be filtered, and they hold the kernel's registers. */
	if (is_diagnostic && !perfmon_capable())
		return -EACCES;
	if (is_diagnostic && (event->attr.exclude_user || event->attr.exclude_kernel))
		return -EINVAL;
	error = set_rate(event, &about, event->attr.sample_period);
	if (error)
		return error;

	/* Left in frequency mode, perf would restart the event at every tick to tune its period. */
	event->attr.freq = 0;
	event->attr.sample_period = vsf_interval(event);
	event->hw.sample_period = event->hw.last_period = vsf_interval(event);
	return is_diagnostic ? 0 : allocate_rings(event, vsf_invert(&about, vsf_interval(event)));
}

static int parse_event(struct perf_event *event)
{
	const struct perf_event_attr *attr = &event->attr;
	bool is_supported = !(attr->sample_type & UNSUPPORTED_SAMPLE_TYPES) && !attr->sigtrap;

	vsf_options(event) = attr->freq ? VSF_BY_FREQUENCY : 0;
	if (attr->type != event->pmu->type) {
		/* perf offers other PMUs' events too, and only ENOENT lets it go on looking. */
		bool is_cycles = attr->type == PERF_TYPE_HARDWARE &&
				 attr->config == PERF_COUNT_HW_CPU_CYCLES;

		return is_cycles && is_sampling_event(event) && is_supported ? 0 : -ENOENT;
	}
	if (!is_supported)
		return -EOPNOTSUPP;
	if (attr->config == PV_SAMPLER_EVENT_DIAGNOSTIC)
		vsf_options(event) |= VSF_DIAGNOSTIC;
	else if (attr->config != PV_SAMPLER_EVENT_BASIC)
		return -ENOENT;
	if (attr->config1 == PV_SAMPLER_CONFIG1_FULL_BLOCKS)
		vsf_options(event) |= VSF_FULL_BLOCKS;
	else if (attr->config1)
		return -EINVAL;
	return 0;
}

static void destroy_event(struct perf_event *event)
{
	mutex_lock(&reservation_lock);
	drop_reference();
	mutex_unlock(&reservation_lock);
}

static int init_event(struct perf_event *event)
{
	int error = parse_event(event);

	if (error)
		return error;
	if (event->cpu >= 0 && !cpu_online(event->cpu))
		return -ENODEV;
	event->attr.exclude_idle = 0;
	event->attr.exclude_hv = 0;

	mutex_lock(&reservation_lock);
	error = take_reference();
	if (!error && event->parent) {
		/* A refusal here would fail a fork, and the parent has passed every check. */
		vsf_options(event) = vsf_options(event->parent);
		vsf_interval(event) = READ_ONCE(vsf_interval(event->parent));
	} else if (!error) {
		error = prepare_event(event);
		if (error)
			drop_reference();
	}
	mutex_unlock(&reservation_lock);
	if (!error)
		event->destroy = destroy_event;
	return error;
}

static int change_rate(struct perf_event *event, u64 value)
{
	return set_rate(event, &home_of(event)->about, value);
}

/* The controls under which the interval runs for the CPU's event, but nothing is written. */
static struct pv_sampler_controls enabled_controls(struct vsf_cpu *cpu)
{
	bool is_diagnostic = vsf_options(cpu->event) & VSF_DIAGNOSTIC;

	return (struct pv_sampler_controls){
		.enabled = PV_SAMPLER_BASIC | (is_diagnostic ? PV_SAMPLER_DIAGNOSTIC : 0),
		.interval = READ_ONCE(vsf_interval(cpu->event)),
		.parameter_address = virt_to_phys(cpu->task_ids),
		.vector = cpu->vector,
	};
}

static int activate(struct vsf_cpu *cpu)
{
	struct pv_sampler_controls controls = enabled_controls(cpu);
	bool is_diagnostic = vsf_options(cpu->event) & VSF_DIAGNOSTIC;
	int error;

	if (is_diagnostic) {
		error = vsf_aux_begin(cpu, &controls);
		if (error)
			return error;
	} else {
		if (vsf_basic_plan_growth(cpu)) {
			set_controls(cpu, (struct pv_sampler_controls){});
			vsf_basic_grow(cpu);
		}
		cpu->next_block = 0;
		vsf_ring_aim(&cpu->ring, 0, &controls);
	}
	note_task(current);
	controls.active = controls.enabled;
	error = set_controls(cpu, controls);
	if (!error)
		cpu->event->hw.state = 0;
	else if (is_diagnostic)
		vsf_aux_end(cpu, 0);
	return error;
}

static void start_event(struct perf_event *event, int flags)
{
	if (event->hw.state & PERF_HES_STOPPED)
		activate(this_cpu_ptr(&vsf_cpus));
}

static void stop_event(struct perf_event *event, int flags)
{
	struct vsf_cpu *cpu = this_cpu_ptr(&vsf_cpus);
	struct pv_sampler_information now;

	if (event->hw.state & PERF_HES_STOPPED)
		return;
	/* This is refused only after an error, which has switched the unit off. */
	set_controls(cpu, enabled_controls(cpu));
	event->hw.state = PERF_HES_STOPPED | PERF_HES_UPTODATE;
	if (vsf_options(event) & VSF_DIAGNOSTIC) {
		vsf_query(cpu, &now);
		vsf_aux_end(cpu, now.controls.data_entry);
		return;
	}
	vsf_basic_collect(cpu, true);
	if (cpu->is_throttled)
		WRITE_ONCE(vsf_interval(event), vsf_slower_interval(&cpu->about, vsf_interval(event)));
	cpu->is_throttled = false;
}

/*
 * perf stops an event of a PMU that has AUX buffers whenever its mapping changes, and does not start
 * it again. A basic event has no AUX buffer to let go of, so it only hands over what it has.
 */
static void stop_at_perfs_request(struct perf_event *event, int flags)
{
	stop_event(event, flags);
	if (!(vsf_options(event) & VSF_DIAGNOSTIC))
		start_event(event, PERF_EF_RELOAD);
}

static int add_event(struct perf_event *event, int flags)
{
	struct vsf_cpu *cpu = this_cpu_ptr(&vsf_cpus);
	int error = 0;

	if (cpu->event)
		return -EAGAIN;
	if (!(vsf_options(event) & VSF_DIAGNOSTIC) && !cpu->ring.blocks)
		return -EINVAL;
	cpu->event = event;
	event->hw.state = PERF_HES_STOPPED | PERF_HES_UPTODATE;
	if (flags & PERF_EF_START)
		error = activate(cpu);
	if (error)
		cpu->event = NULL;
	return error;
}

static void delete_event(struct perf_event *event, int flags)
{
	stop_event(event, PERF_EF_UPDATE);
	this_cpu_write(vsf_cpus.event, NULL);
}

/* The count moves on as samples are collected, so it is always as fresh as it can be. */
static void read_event(struct perf_event *event)
{
}

static irqreturn_t handle_alerts(int irq, void *data)
{
	struct vsf_cpu *cpu = data;
	struct perf_event *event = cpu->event;
	u32 alerts = 0;

	pv_call(sampler, PV_SAMPLER_OP_TAKE_ALERTS, cpu->unit, &alerts, sizeof(alerts));
	if (alerts & ~PV_SAMPLER_ALERT_BLOCK_READY)
		dev_err_ratelimited(&sampler->pci->dev,
				    "unit %u is off until every event is closed: alerts %#x\n",
				    cpu->unit, alerts);
	if (cpu != this_cpu_ptr(&vsf_cpus) || !event || (event->hw.state & PERF_HES_STOPPED))
		return IRQ_HANDLED;

	if (!(vsf_options(event) & VSF_DIAGNOSTIC)) {
		vsf_basic_collect(cpu, false);
		if (!cpu->is_throttled && !vsf_basic_plan_growth(cpu))
			return IRQ_HANDLED;
	}
	/* A new run of AUX pages, a longer interval and a larger ring each take a restart. */
	stop_event(event, PERF_EF_UPDATE);
	start_event(event, PERF_EF_RELOAD);
	return IRQ_HANDLED;
}

static struct pmu pmu = {
	.module = THIS_MODULE,
	.attr_groups = vsf_groups,
	/* Linux 6.1 keeps the hardware context for one PMU, the core's own. */
	.task_ctx_nr = perf_sw_context,
	.event_init = init_event,
	.check_period = change_rate,
	.add = add_event,
	.del = delete_event,
	.start = start_event,
	.stop = stop_at_perfs_request,
	.read = read_event,
	.setup_aux = vsf_aux_setup,
	.free_aux = vsf_aux_free,
};

static int probe_cpu(int index)
{
	struct vsf_cpu *cpu = per_cpu_ptr(&vsf_cpus, index);
	struct pci_dev *pci = sampler->pci;
	int error;

	cpu->unit = pv_vcpu_of(index);
	error = vsf_query(cpu, &cpu->about);
	if (error)
		return error;
	/* Per-CPU data need not have a physical address that virt_to_phys() can find. */
	cpu->task_ids = devm_kzalloc(&pci->dev, L1_CACHE_BYTES, GFP_KERNEL);
	if (!cpu->task_ids)
		return -ENOMEM;
	for (cpu->vector = 0; cpu->vector < sampler->vectors; cpu->vector++) {
		const struct cpumask *affinity = pci_irq_get_affinity(pci, cpu->vector);

		if (affinity && cpumask_equal(affinity, cpumask_of(index)))
			return devm_request_irq(&pci->dev, pci_irq_vector(pci, cpu->vector),
						handle_alerts, IRQF_NO_THREAD, "vsf", cpu);
	}
	return dev_err_probe(&pci->dev, -ENOSPC, "CPU %d has no vector of its own\n", index);
}

static void find_task_switch(struct tracepoint *tracepoint, void *unused)
{
	if (!strcmp(tracepoint->name, "sched_switch"))
		task_switch = tracepoint;
}

static int sampler_probe(struct pv_device *device)
{
	int index, error;

	sampler = device;
	for_each_kernel_tracepoint(find_task_switch, NULL);
	if (!task_switch)
		return dev_err_probe(&device->pci->dev, -ENODEV, "task IDs need CONFIG_TRACEPOINTS\n");
	for_each_present_cpu(index) {
		error = probe_cpu(index);
		if (error)
			return error;
	}
	vsf_list_events(raw_cpu_ptr(&vsf_cpus)->about.authorised);
	return perf_pmu_register(&pmu, "vsf", -1);
}

static void sampler_remove(struct pv_device *device)
{
	perf_pmu_unregister(&pmu);
	tracepoint_synchronize_unregister();
}

const struct pv_function pv_sampler_function = {
	.per_cpu_vectors = true,
	.probe = sampler_probe,
	.remove = sampler_remove,
};
