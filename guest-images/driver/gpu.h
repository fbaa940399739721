/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/* What /dev/vgpu shares with the GPU's profiler nodes. */
#ifndef PERFVISOR_GPU_H
#define PERFVISOR_GPU_H

#include <linux/fs.h>

#include "perfvisor.h"

extern struct pv_device *pv_gpu;
extern const struct file_operations pv_gpu_context_operations;

/* An open file of any of the three nodes is just the device's handle for it. */
static inline u32 pv_gpu_handle(const struct file *file)
{
	return (unsigned long)file->private_data;
}

int pv_gpu_open(struct file *file, u32 op, void *payload, size_t size);

/* Serves an ioctl whose argument is a struct pv_gpu_transfer, in as many commands as it takes. */
long pv_gpu_transfer(u32 op, u32 handle, void __user *argument, bool to_device);

int pv_gpu_register_profilers(void);
void pv_gpu_deregister_profilers(void);

#endif
