// SPDX-License-Identifier: MIT OR GPL-2.0-only
/* What the perf PMU "vsf" shows in sysfs: its events, its accounts and its limits. */

#include <linux/module.h>

#include "sampler.h"

#define FEWEST_BLOCKS	2
#define MOST_BLOCKS	8176

unsigned int vsf_min_blocks = 15;
unsigned int vsf_max_blocks = MOST_BLOCKS;
unsigned int vsf_max_rate = 100000;

/* The module's parameter lock makes the comparison of the two limits safe. */
static int set_limit(const char *text, const struct kernel_param *parameter)
{
	if (parameter->arg == &vsf_min_blocks)
		return param_set_uint_minmax(text, parameter, FEWEST_BLOCKS, vsf_max_blocks - 1);
	if (parameter->arg == &vsf_max_blocks)
		return param_set_uint_minmax(text, parameter, vsf_min_blocks + 1, MOST_BLOCKS);
	return param_set_uint_minmax(text, parameter, 1, INT_MAX);
}

static const struct kernel_param_ops limit = { .set = set_limit, .get = param_get_uint };

module_param_cb(vsf_min_blocks, &limit, &vsf_min_blocks, 0644);
MODULE_PARM_DESC(vsf_min_blocks, "the fewest sample blocks for each CPU");
module_param_cb(vsf_max_blocks, &limit, &vsf_max_blocks, 0644);
MODULE_PARM_DESC(vsf_max_blocks, "the most sample blocks for each CPU");
module_param_cb(vsf_max_rate, &limit, &vsf_max_rate, 0644);
MODULE_PARM_DESC(vsf_max_rate, "the samples a second above which a CPU is throttled");

static ssize_t units_show(struct device *device, struct device_attribute *attribute, char *text)
{
	int index, length = sysfs_emit(text, "cpu interval blocks produced delivered filtered lost\n");
	struct pv_sampler_information now;

	for_each_present_cpu(index) {
		struct vsf_cpu *cpu = per_cpu_ptr(&vsf_cpus, index);
		int error = vsf_query(cpu, &now);

		if (error)
			return error;
		length += sysfs_emit_at(text, length, "%d %llu %u %llu %llu %llu %llu\n", index,
					now.controls.interval, cpu->ring.blocks, now.produced,
					cpu->delivered, cpu->filtered, cpu->lost);
	}
	return length;
}
static DEVICE_ATTR_ADMIN_RO(units);

static ssize_t show_event(struct device *device, struct device_attribute *attribute, char *text)
{
	return sysfs_emit(text, "event=%#llx\n",
			  container_of(attribute, struct perf_pmu_events_attr, attr)->id);
}

PMU_FORMAT_ATTR(event, "config:0-63");
PMU_FORMAT_ATTR(full_blocks, "config1:2");
PMU_EVENT_ATTR(basic, event_basic, PV_SAMPLER_EVENT_BASIC, show_event);
PMU_EVENT_ATTR(diagnostic, event_diagnostic, PV_SAMPLER_EVENT_DIAGNOSTIC, show_event);

/* The events that the host allows. */
static struct attribute *events[3];
static struct attribute *formats[] = { &format_attr_event.attr, &format_attr_full_blocks.attr, NULL };
static struct attribute *statuses[] = { &dev_attr_units.attr, NULL };

const struct attribute_group *vsf_groups[] = {
	&(const struct attribute_group){ .name = "events", .attrs = events },
	&(const struct attribute_group){ .name = "format", .attrs = formats },
	&(const struct attribute_group){ .attrs = statuses },
	NULL,
};

void vsf_list_events(u32 authorised)
{
	events[0] = authorised & PV_SAMPLER_BASIC ? &event_basic.attr.attr : NULL;
	events[1] = authorised & PV_SAMPLER_DIAGNOSTIC ? &event_diagnostic.attr.attr : NULL;
}
