/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/* What the parts of the driver share: the devices' command transport. */
#ifndef PERFVISOR_H
#define PERFVISOR_H

#include <linux/pci.h>
#include <linux/smp.h>
#include <linux/types.h>

#include "perfvisor_abi.h"

/*
 * A device that has been enabled and reset, and whose vectors are allocated. It cannot be unbound
 * and the machine has no hot-plug, so it lasts until the module is unloaded.
 */
struct pv_device {
	struct pci_dev *pci;
	void __iomem *registers;
	unsigned int vectors;
	const struct pv_function *function;
};

/* The driver of one kind of device, of which a machine has at most one. */
struct pv_function {
	/* Whether to tie each vector to a CPU of its own. */
	bool per_cpu_vectors;
	/* May use devm_ resources on &device->pci->dev. */
	int (*probe)(struct pv_device *device);
	void (*remove)(struct pv_device *device);
};

extern const struct pv_function pv_gpu_function;
extern const struct pv_function pv_perfmon_function;
extern const struct pv_function pv_sampler_function;

/* The devices know a vCPU by its APIC ID. */
static inline u32 pv_vcpu_of(unsigned int cpu)
{
	return cpu_physical_id(cpu);
}

/*
 * Runs one command to its end, from any context but NMI. @payload is any kernel memory, and is
 * updated even after an error. Returns zero or a negative error number.
 *
 * pv_open() is for an operation that returns a new handle in @handle.
 */
int pv_call(struct pv_device *device, u32 op, u32 handle, void *payload, size_t size);
int pv_open(struct pv_device *device, u32 op, u32 *handle, void *payload, size_t size);

/* Runs a command whose payload is the argument of the ioctl @request, and copies it out on success. */
long pv_forward_ioctl(struct pv_device *device, u32 op, u32 handle, unsigned int request,
		      unsigned long argument);

#endif
