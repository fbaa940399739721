// SPDX-License-Identifier: MIT OR GPL-2.0-only
/*
 * /dev/vgpu, each open of which is a GPU context. The device keeps all the state and makes the
 * checks. This adds what it cannot do: reach a process's memory, sleep, and see capabilities.
 */

#include <linux/capability.h>
#include <linux/interrupt.h>
#include <linux/miscdevice.h>
#include <linux/module.h>
#include <linux/poll.h>
#include <linux/sched/signal.h>
#include <linux/slab.h>
#include <linux/uaccess.h>

#include "gpu.h"

#define TRANSFER_BYTES (PV_TRANSPORT_MAX_PAYLOAD - sizeof(struct pv_gpu_transfer))
#define SAMPLES_PER_COMMAND \
	((PV_TRANSPORT_MAX_PAYLOAD - sizeof(struct pv_gpu_read_samples)) / sizeof(struct pv_gpu_sample))

struct pv_device *pv_gpu;
static DECLARE_WAIT_QUEUE_HEAD(waiters);

int pv_gpu_open(struct file *file, u32 op, void *payload, size_t size)
{
	u32 handle = 0;
	int error = pv_open(pv_gpu, op, &handle, payload, size);

	file->private_data = (void *)(unsigned long)handle;
	return error;
}

static int context_open(struct inode *inode, struct file *file)
{
	return pv_gpu_open(file, PV_GPU_OP_OPEN, NULL, 0);
}

static int context_release(struct inode *inode, struct file *file)
{
	return pv_call(pv_gpu, PV_GPU_OP_CLOSE, pv_gpu_handle(file), NULL, 0);
}

long pv_gpu_transfer(u32 op, u32 handle, void __user *argument, bool to_device)
{
	struct {
		struct pv_gpu_transfer part;
		u8 data[TRANSFER_BYTES];
	} *command;
	struct pv_gpu_transfer left;
	long error;

	if (copy_from_user(&left, argument, sizeof(left)))
		return -EFAULT;
	command = kzalloc(sizeof(*command), GFP_KERNEL);
	if (!command)
		return -ENOMEM;

	/* An empty transfer at the end checks the whole range before anything is copied. */
	command->part.buffer = left.buffer;
	if (check_add_overflow(left.offset, (u64)left.size, &command->part.offset))
		error = -EINVAL;
	else
		error = pv_call(pv_gpu, op, handle, command, sizeof(command->part));

	while (!error && left.size) {
		void __user *user = u64_to_user_ptr(left.pointer);
		u32 size = min_t(u32, left.size, TRANSFER_BYTES);

		command->part.offset = left.offset;
		command->part.size = size;
		if (fatal_signal_pending(current))
			error = -EINTR;
		else if (to_device && copy_from_user(command->data, user, size))
			error = -EFAULT;
		else
			error = pv_call(pv_gpu, op, handle, command, sizeof(command->part) + size);
		if (!error && !to_device && copy_to_user(user, command->data, size))
			error = -EFAULT;
		left.pointer += size;
		left.offset += size;
		left.size -= size;
		cond_resched();
	}
	kfree(command);
	return error;
}

static long wait_until_idle(struct file *file, u32 op)
{
	long status = -EAGAIN;

	if (file->f_flags & O_NONBLOCK)
		return pv_call(pv_gpu, op, pv_gpu_handle(file), NULL, 0);
	if (wait_event_interruptible(waiters,
			(status = pv_call(pv_gpu, op, pv_gpu_handle(file), NULL, 0)) != -EAGAIN))
		return -ERESTARTSYS;
	return status;
}

static long sampling(u32 op, u32 handle, void __user *argument)
{
	struct {
		struct pv_gpu_sampling request;
		struct pv_gpu_format formats[PV_GPU_METHODS];
	} command = {};
	struct pv_gpu_sampling *request = &command.request;
	void __user *formats;
	size_t size;
	long error;

	if (copy_from_user(request, argument, sizeof(*request)))
		return -EFAULT;
	formats = u64_to_user_ptr(request->formats);
	size = min_t(u32, request->format_count, PV_GPU_METHODS) * sizeof(command.formats[0]);
	/* The device answers EFAULT in its turn, if it needs the formats and they are missing. */
	if (copy_from_user(command.formats, formats, size))
		size = 0;

	error = pv_call(pv_gpu, op, handle, &command, sizeof(*request) + size);
	if (error == -EEXIST || (!error && request->op == PV_GPU_SAMPLING_QUERY)) {
		if (copy_to_user(formats, command.formats, size))
			error = -EFAULT;
	}
	return copy_to_user(argument, request, sizeof(*request)) ? -EFAULT : error;
}

static long read_samples(u32 op, u32 handle, void __user *argument)
{
	struct {
		struct pv_gpu_read_samples read;
		struct pv_gpu_sample samples[SAMPLES_PER_COMMAND];
	} *command = kzalloc(sizeof(*command), GFP_KERNEL);
	struct pv_gpu_sample __user *samples;
	u32 capacity, wanted, total = 0;
	long error = 0;

	if (!command)
		return -ENOMEM;
	if (copy_from_user(&command->read, argument, sizeof(command->read)))
		error = -EFAULT;
	samples = u64_to_user_ptr(command->read.samples);
	capacity = command->read.count;

	while (!error) {
		wanted = min_t(u32, capacity - total, SAMPLES_PER_COMMAND);
		command->read.count = wanted;
		/* Samples that have left the ring cannot go back, so try the memory first. */
		if (clear_user(samples + total, wanted * sizeof(*samples)))
			error = -EFAULT;
		else
			error = pv_call(pv_gpu, op, handle, command,
					sizeof(command->read) + wanted * sizeof(*samples));
		if (!error && copy_to_user(samples + total, command->samples,
					   command->read.count * sizeof(*samples)))
			error = -EFAULT;
		if (error)
			break;
		total += command->read.count;
		if (command->read.count < wanted || total == capacity || signal_pending(current))
			break;
		cond_resched();
	}

	command->read.count = total;
	if (!error || total)
		error = copy_to_user(argument, &command->read, sizeof(command->read)) ? -EFAULT : 0;
	kfree(command);
	return error;
}

static long context_ioctl(struct file *file, unsigned int request, unsigned long argument)
{
	u32 op = _IOC_NR(request), handle = pv_gpu_handle(file);
	void __user *user = (void __user *)argument;

	switch (request) {
	case PV_GPU_IOCTL_CREATE_BUFFER:
	case PV_GPU_IOCTL_FREE_BUFFER:
	case PV_GPU_IOCTL_LOAD_KERNEL:
	case PV_GPU_IOCTL_FREE_KERNEL:
	case PV_GPU_IOCTL_DISPATCH:
		return pv_forward_ioctl(pv_gpu, op, handle, request, argument);
	case PV_GPU_IOCTL_WRITE_BUFFER:
	case PV_GPU_IOCTL_READ_BUFFER:
		return pv_gpu_transfer(op, handle, user, request == PV_GPU_IOCTL_WRITE_BUFFER);
	case PV_GPU_IOCTL_WAIT:
		return wait_until_idle(file, op);
	/* A sample's timing says what other processes do on the same compute units. */
	case PV_GPU_IOCTL_SAMPLING:
		return perfmon_capable() ? sampling(op, handle, user) : -EACCES;
	case PV_GPU_IOCTL_READ_SAMPLES:
		return perfmon_capable() ? read_samples(op, handle, user) : -EACCES;
	default:
		return -ENOTTY;
	}
}

static __poll_t context_poll(struct file *file, poll_table *table)
{
	u32 ready = 0;

	poll_wait(file, &waiters, table);
	if (pv_call(pv_gpu, PV_GPU_OP_POLL, pv_gpu_handle(file), &ready, sizeof(ready)))
		return EPOLLERR;
	return (ready & PV_GPU_READY_IDLE ? EPOLLOUT | EPOLLWRNORM : 0) |
	       (ready & PV_GPU_READY_SAMPLES ? EPOLLIN | EPOLLRDNORM : 0);
}

const struct file_operations pv_gpu_context_operations = {
	.owner = THIS_MODULE,
	.open = context_open,
	.release = context_release,
	.unlocked_ioctl = context_ioctl,
	.compat_ioctl = compat_ptr_ioctl,
	.poll = context_poll,
};

static struct miscdevice node = {
	.minor = MISC_DYNAMIC_MINOR,
	.name = "vgpu",
	.fops = &pv_gpu_context_operations,
	.mode = 0666,
};

static irqreturn_t gpu_interrupt(int irq, void *unused)
{
	wake_up_interruptible(&waiters);
	return IRQ_HANDLED;
}

static int gpu_probe(struct pv_device *device)
{
	int error;

	pv_gpu = device;
	error = devm_request_irq(&device->pci->dev, pci_irq_vector(device->pci, 0), gpu_interrupt, 0,
				 node.name, device);
	if (!error)
		error = misc_register(&node);
	if (error)
		return error;
	error = pv_gpu_register_profilers();
	if (error)
		misc_deregister(&node);
	return error;
}

static void gpu_remove(struct pv_device *device)
{
	pv_gpu_deregister_profilers();
	misc_deregister(&node);
}

const struct pv_function pv_gpu_function = {
	.probe = gpu_probe,
	.remove = gpu_remove,
};
