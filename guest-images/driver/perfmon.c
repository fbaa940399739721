// SPDX-License-Identifier: MIT OR GPL-2.0-only
/* /dev/perfmon_core and /dev/perfmon_uncore. The device keeps all the state and makes the checks. */

#include <linux/fs.h>
#include <linux/miscdevice.h>
#include <linux/module.h>
#include <linux/slab.h>
#include <linux/smp.h>
#include <linux/uaccess.h>

#include "perfvisor.h"

struct perfmon_file {
	u32 source;
	u32 handle;
	struct pv_perfmon_description description;
};

static struct pv_device *perfmon;
static struct miscdevice nodes[2];

static void sync_this_cpu(void *unused)
{
	u32 vcpu = pv_vcpu_of(smp_processor_id());

	pv_call(perfmon, PV_PERFMON_OP_SYNC, 0, &vcpu, sizeof(vcpu));
}

/* A running vCPU reports its time and its instructions only when it is asked to. */
static void sync_source(struct perfmon_file *open)
{
	if (open->source == PV_PERFMON_SOURCE_CORE)
		on_each_cpu(sync_this_cpu, NULL, true);
}

static int perfmon_open(struct inode *inode, struct file *file)
{
	struct pv_perfmon_open request = {
		.source = (struct miscdevice *)file->private_data - nodes,
		.writable = !!(file->f_mode & FMODE_WRITE),
	};
	struct perfmon_file *open = kzalloc(sizeof(*open), GFP_KERNEL);
	int error;

	if (!open)
		return -ENOMEM;
	open->source = request.source;
	error = pv_open(perfmon, PV_PERFMON_OP_OPEN, &open->handle, &request, sizeof(request));
	if (error)
		goto free;
	error = pv_call(perfmon, PV_PERFMON_OP_DESCRIBE, open->handle, &open->description,
			sizeof(open->description));
	if (error)
		goto close;
	file->private_data = open;
	return nonseekable_open(inode, file);

close:
	pv_call(perfmon, PV_PERFMON_OP_CLOSE, open->handle, NULL, 0);
free:
	kfree(open);
	return error;
}

static int perfmon_release(struct inode *inode, struct file *file)
{
	struct perfmon_file *open = file->private_data;

	if (file->f_mode & FMODE_WRITE)
		sync_source(open);
	pv_call(perfmon, PV_PERFMON_OP_CLOSE, open->handle, NULL, 0);
	kfree(open);
	return 0;
}

static int copy_out(void __user *to, const void *from, size_t count, size_t size)
{
	return copy_to_user(to, from, count * size) ? -EFAULT : 0;
}

static int sample_registers(struct perfmon_file *open, u64 __user *values)
{
	const struct pv_perfmon_layout *layout = &open->description.layout;
	size_t count = min_t(size_t, layout->register_count, PV_PERFMON_MAX_REGISTERS);
	struct pv_perfmon_registers registers = {};
	int error = 0;

	sync_source(open);
	for (; !error && registers.unit < layout->unit_count; registers.unit++, values += count) {
		error = pv_call(perfmon, PV_PERFMON_OP_SAMPLE, open->handle, &registers,
				sizeof(registers));
		if (!error)
			error = copy_out(values, registers.values, count, sizeof(*values));
	}
	return error;
}

/* Copies out as much of a list as there is room for, and replaces the room with its length. */
static int specify_list(u64 address, u16 *room, const void *list, u32 count, size_t size)
{
	u32 copied = address ? min_t(u32, *room, count) : 0;

	*room = count;
	return copy_out(u64_to_user_ptr(address), list, copied, size);
}

static int specify(struct perfmon_file *open, void __user *user)
{
	struct pv_perfmon_config *config = kzalloc(sizeof(*config), GFP_KERNEL);
	struct pv_perfmon_spec spec;
	int error;

	if (!config)
		return -ENOMEM;
	error = pv_call(perfmon, PV_PERFMON_OP_SPECIFY, open->handle, config, sizeof(*config));
	if (!error && copy_from_user(&spec, user, sizeof(spec)))
		error = -EFAULT;
	if (!error)
		error = specify_list(spec.events, &spec.event_count, config->events,
				     config->event_count, sizeof(config->events[0]));
	if (!error)
		error = specify_list(spec.attributes, &spec.attribute_count, config->attributes,
				     config->attribute_count, sizeof(config->attributes[0]));
	if (!error)
		error = copy_out(user, &spec, 1, sizeof(spec));
	kfree(config);
	return error;
}

static long perfmon_ioctl(struct file *file, unsigned int request, unsigned long argument)
{
	struct perfmon_file *open = file->private_data;
	const struct pv_perfmon_description *about = &open->description;
	void __user *user = (void __user *)argument;

	switch (request) {
	case PV_PERFMON_IOC_GET_LAYOUT:
		return copy_out(user, &about->layout, 1, sizeof(about->layout));
	case PV_PERFMON_IOC_LIST_ATTRS:
		return copy_out(user, about->attributes, about->layout.attribute_count,
				sizeof(about->attributes[0]));
	case PV_PERFMON_IOC_LIST_REGS:
		return copy_out(user, about->registers, about->layout.register_count,
				sizeof(about->registers[0]));
	case PV_PERFMON_IOC_SAMPLE_REGS:
		return sample_registers(open, user);
	case PV_PERFMON_IOC_ADD_EVENT:
		return pv_forward_ioctl(perfmon, PV_PERFMON_OP_ADD_EVENT, open->handle, request,
					argument);
	case PV_PERFMON_IOC_SET_ATTR:
		return pv_forward_ioctl(perfmon, PV_PERFMON_OP_SET_ATTRIBUTE, open->handle, request,
					argument);
	case PV_PERFMON_IOC_CONFIGURE:
		sync_source(open);
		return pv_call(perfmon, PV_PERFMON_OP_CONFIGURE, open->handle, NULL, 0);
	case PV_PERFMON_IOC_SPECIFY:
		return specify(open, user);
	default:
		return -EOPNOTSUPP;
	}
}

static const struct file_operations perfmon_operations = {
	.owner = THIS_MODULE,
	.open = perfmon_open,
	.release = perfmon_release,
	.unlocked_ioctl = perfmon_ioctl,
	.compat_ioctl = compat_ptr_ioctl,
};

#define PERFMON_NODE(node_name) \
	{ .minor = MISC_DYNAMIC_MINOR, .name = node_name, .fops = &perfmon_operations, .mode = 0666 }

static struct miscdevice nodes[2] = {
	[PV_PERFMON_SOURCE_CORE] = PERFMON_NODE("perfmon_core"),
	[PV_PERFMON_SOURCE_UNCORE] = PERFMON_NODE("perfmon_uncore"),
};

static int perfmon_probe(struct pv_device *device)
{
	int error;

	perfmon = device;
	error = misc_register(&nodes[PV_PERFMON_SOURCE_CORE]);
	if (error)
		return error;
	error = misc_register(&nodes[PV_PERFMON_SOURCE_UNCORE]);
	if (error)
		misc_deregister(&nodes[PV_PERFMON_SOURCE_CORE]);
	return error;
}

static void perfmon_remove(struct pv_device *device)
{
	misc_deregister(&nodes[PV_PERFMON_SOURCE_UNCORE]);
	misc_deregister(&nodes[PV_PERFMON_SOURCE_CORE]);
}

const struct pv_function pv_perfmon_function = {
	.probe = perfmon_probe,
	.remove = perfmon_remove,
};
