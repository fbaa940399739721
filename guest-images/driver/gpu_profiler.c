// SPDX-License-Identifier: MIT OR GPL-2.0-only
/* /dev/vgpu-prof-dev and /dev/vgpu-prof-ctx, each open of which is a profiler object. */

#include <linux/file.h>
#include <linux/miscdevice.h>
#include <linux/module.h>
#include <linux/slab.h>
#include <linux/uaccess.h>

#include "gpu.h"

static struct miscdevice nodes[2];

static int profiler_open(struct inode *inode, struct file *file)
{
	u32 scope = (struct miscdevice *)file->private_data - nodes;

	return pv_gpu_open(file, PV_PROFILER_OP_OPEN, &scope, sizeof(scope));
}

static int profiler_release(struct inode *inode, struct file *file)
{
	return pv_call(pv_gpu, PV_PROFILER_OP_CLOSE, pv_gpu_handle(file), NULL, 0);
}

/* Having a context's descriptor is what entitles a process to profile it. */
static long bind_context(u32 op, u32 handle, void __user *argument)
{
	struct pv_profiler_bind_context request;
	struct file *context;
	long error;

	if (copy_from_user(&request, argument, sizeof(request)))
		return -EFAULT;
	context = request.descriptor < 0 ? NULL : fget(request.descriptor);
	request.handle = 0;
	if (context && context->f_op == &pv_gpu_context_operations)
		request.handle = pv_gpu_handle(context);
	error = pv_call(pv_gpu, op, handle, &request, sizeof(request));
	if (context)
		fput(context);
	return error;
}

/* The whole batch goes in one command, so the device can check it all before it runs any. */
static long exec_reg_ops(u32 op, u32 handle, void __user *argument)
{
	struct {
		struct pv_profiler_reg_ops batch;
		struct pv_profiler_reg_op ops[PV_PROFILER_MAX_REG_OPS];
	} *command = kzalloc(sizeof(*command), GFP_KERNEL);
	void __user *ops;
	size_t size;
	long error = -EFAULT;

	if (!command)
		return -ENOMEM;
	if (copy_from_user(&command->batch, argument, sizeof(command->batch)))
		goto out;
	ops = u64_to_user_ptr(command->batch.ops);
	size = command->batch.count * sizeof(command->ops[0]);
	/* The device answers EINVAL or EFAULT in its turn, if the operations are missing. */
	if (size > sizeof(command->ops) || copy_from_user(command->ops, ops, size))
		size = 0;

	error = pv_call(pv_gpu, op, handle, command, sizeof(command->batch) + size);
	if (!error && (copy_to_user(ops, command->ops, size) ||
		       copy_to_user(argument, &command->batch, sizeof(command->batch))))
		error = -EFAULT;
out:
	kfree(command);
	return error;
}

static bool is_well_formed(unsigned int request)
{
	unsigned int last = PV_PROFILER_IOCTL_READ_STREAM;

	return _IOC_TYPE(request) == _IOC_TYPE(last) &&
	       _IOC_NR(request) != 0 && _IOC_NR(request) <= _IOC_NR(last) &&
	       _IOC_SIZE(request) <= sizeof(struct pv_profiler_get_put);
}

static long profiler_ioctl(struct file *file, unsigned int request, unsigned long argument)
{
	u32 op = PV_PROFILER_OP_BASE + _IOC_NR(request), handle = pv_gpu_handle(file);
	void __user *user = (void __user *)argument;

	switch (request) {
	case PV_PROFILER_IOCTL_RESERVE:
	case PV_PROFILER_IOCTL_RELEASE:
	case PV_PROFILER_IOCTL_ALLOC_STREAM:
	case PV_PROFILER_IOCTL_FREE_STREAM:
	case PV_PROFILER_IOCTL_BIND_RESOURCES:
	case PV_PROFILER_IOCTL_UNBIND_RESOURCES:
	case PV_PROFILER_IOCTL_UPDATE_GET_PUT:
	case PV_PROFILER_IOCTL_UNBIND_CONTEXT:
		return pv_forward_ioctl(pv_gpu, op, handle, request, argument);
	case PV_PROFILER_IOCTL_BIND_CONTEXT:
		return bind_context(op, handle, user);
	case PV_PROFILER_IOCTL_EXEC_REG_OPS:
		return exec_reg_ops(op, handle, user);
	case PV_PROFILER_IOCTL_READ_STREAM:
		return pv_gpu_transfer(op, handle, user, false);
	default:
		return is_well_formed(request) ? -ENOTTY : -EINVAL;
	}
}

static const struct file_operations profiler_operations = {
	.owner = THIS_MODULE,
	.open = profiler_open,
	.release = profiler_release,
	.unlocked_ioctl = profiler_ioctl,
	.compat_ioctl = compat_ptr_ioctl,
};

#define PROFILER_NODE(node_name, node_mode) \
	{ .minor = MISC_DYNAMIC_MINOR, .name = node_name, .fops = &profiler_operations, .mode = node_mode }

/* Device scope sees every process's work. */
static struct miscdevice nodes[2] = {
	[PV_PROFILER_SCOPE_DEVICE] = PROFILER_NODE("vgpu-prof-dev", 0600),
	[PV_PROFILER_SCOPE_CONTEXT] = PROFILER_NODE("vgpu-prof-ctx", 0666),
};

int pv_gpu_register_profilers(void)
{
	int error = misc_register(&nodes[PV_PROFILER_SCOPE_DEVICE]);

	if (error)
		return error;
	error = misc_register(&nodes[PV_PROFILER_SCOPE_CONTEXT]);
	if (error)
		misc_deregister(&nodes[PV_PROFILER_SCOPE_DEVICE]);
	return error;
}

void pv_gpu_deregister_profilers(void)
{
	misc_deregister(&nodes[PV_PROFILER_SCOPE_CONTEXT]);
	misc_deregister(&nodes[PV_PROFILER_SCOPE_DEVICE]);
}
