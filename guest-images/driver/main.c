// SPDX-License-Identifier: MIT OR GPL-2.0-only
/* Binds to Perfvisor's profiler devices, and carries commands to them. */

#include <linux/io.h>
#include <linux/module.h>
#include <linux/percpu.h>
#include <linux/slab.h>
#include <linux/uaccess.h>

#include "perfvisor.h"

struct command_page {
	struct pv_transport_command command;
	u8 payload[PV_TRANSPORT_MAX_PAYLOAD];
};

/* Commands are synchronous, so with interrupts off one page serves a CPU for every device. */
static DEFINE_PER_CPU(struct command_page *, command_pages);

int pv_open(struct pv_device *device, u32 op, u32 *handle, void *payload, size_t size)
{
	struct command_page *page;
	unsigned long flags;
	int status;

	if (size > sizeof(page->payload))
		return -E2BIG;

	local_irq_save(flags);
	page = this_cpu_read(command_pages);
	/* The status stays as it is only if the device does not answer. */
	page->command = (struct pv_transport_command){
		.op = op, .handle = *handle, .size = size, .status = EIO,
	};
	memcpy(page->payload, payload, size);
	/* The machine has no IOMMU, so its devices take physical addresses. */
	writeq(virt_to_phys(page), device->registers + PV_TRANSPORT_REG_COMMAND);
	memcpy(payload, page->payload, size);
	*handle = page->command.handle;
	status = page->command.status;
	local_irq_restore(flags);
	return -status;
}

int pv_call(struct pv_device *device, u32 op, u32 handle, void *payload, size_t size)
{
	return pv_open(device, op, &handle, payload, size);
}

long pv_forward_ioctl(struct pv_device *device, u32 op, u32 handle, unsigned int request,
		      unsigned long argument)
{
	void __user *user = (void __user *)argument;
	size_t size = _IOC_SIZE(request);
	void *payload = kzalloc(size, GFP_KERNEL);
	long error;

	if (!payload)
		return -ENOMEM;
	if ((_IOC_DIR(request) & _IOC_WRITE) && copy_from_user(payload, user, size))
		error = -EFAULT;
	else
		error = pv_call(device, op, handle, payload, size);
	if (!error && (_IOC_DIR(request) & _IOC_READ) && copy_to_user(user, payload, size))
		error = -EFAULT;
	kfree(payload);
	return error;
}

static void reset_device(struct pci_dev *pci)
{
	struct pv_device *device = pci_get_drvdata(pci);

	writel(0, device->registers + PV_TRANSPORT_REG_RESET);
}

static int probe_device(struct pci_dev *pci, const struct pci_device_id *id)
{
	const struct pv_function *function = (const void *)id->driver_data;
	unsigned int flags = PCI_IRQ_MSIX | (function->per_cpu_vectors ? PCI_IRQ_AFFINITY : 0);
	struct pv_device *device;
	int result;

	if (pci->revision != PV_TRANSPORT_REVISION)
		return dev_err_probe(&pci->dev, -ENODEV,
				     "unknown revision %u; rebuild from `perfvisor guest-tools`\n",
				     pci->revision);

	device = devm_kzalloc(&pci->dev, sizeof(*device), GFP_KERNEL);
	if (!device)
		return -ENOMEM;
	result = pcim_enable_device(pci);
	if (result)
		return result;
	device->registers = pcim_iomap(pci, PV_TRANSPORT_REGISTER_BAR, 0);
	if (!device->registers)
		return -ENOMEM;
	device->pci = pci;
	device->function = function;
	pci_set_drvdata(pci, device);

	/* An earlier kernel may have left the device writing to memory. */
	reset_device(pci);
	pci_set_master(pci);
	result = pci_alloc_irq_vectors(pci, 1, pci_msix_vec_count(pci), flags);
	if (result < 0)
		return result;
	device->vectors = result;
	return function->probe(device);
}

static void remove_device(struct pci_dev *pci)
{
	struct pv_device *device = pci_get_drvdata(pci);

	device->function->remove(device);
	reset_device(pci);
}

#define PV_DEVICE(id, function) \
	{ PCI_DEVICE(PV_TRANSPORT_VENDOR_ID, id), .driver_data = (kernel_ulong_t)&(function) }

static const struct pci_device_id device_ids[] = {
	PV_DEVICE(PV_TRANSPORT_DEVICE_GPU, pv_gpu_function),
	PV_DEVICE(PV_TRANSPORT_DEVICE_PERFMON, pv_perfmon_function),
	PV_DEVICE(PV_TRANSPORT_DEVICE_SAMPLER, pv_sampler_function),
	{}
};
MODULE_DEVICE_TABLE(pci, device_ids);

static struct pci_driver driver = {
	.name = KBUILD_MODNAME,
	.id_table = device_ids,
	.probe = probe_device,
	.remove = remove_device,
	.shutdown = reset_device,
	/* Open files and perf events pin the module, and nothing else can take a device away. */
	.driver.suppress_bind_attrs = true,
};

static void free_command_pages(void)
{
	int cpu;

	for_each_possible_cpu(cpu)
		free_page((unsigned long)per_cpu(command_pages, cpu));
}

static int __init perfvisor_init(void)
{
	int cpu, error = 0;

	BUILD_BUG_ON(sizeof(struct command_page) > PAGE_SIZE);
	for_each_possible_cpu(cpu) {
		per_cpu(command_pages, cpu) = (void *)get_zeroed_page(GFP_KERNEL);
		if (!per_cpu(command_pages, cpu))
			error = -ENOMEM;
	}
	if (!error)
		error = pci_register_driver(&driver);
	if (error)
		free_command_pages();
	return error;
}
module_init(perfvisor_init);

static void __exit perfvisor_exit(void)
{
	pci_unregister_driver(&driver);
	free_command_pages();
}
module_exit(perfvisor_exit);

MODULE_DESCRIPTION("Perfvisor's GPU profiler, perfmon and sampler devices");
MODULE_LICENSE("Dual MIT/GPL");
