// SPDX-License-Identifier: GPL-2.0-only
/*
 * The service VM's end of each link. It turns kicks into eventfds and eventfds
 * into calls, and hands out the link page and the window for mapping.
 *
 * The guest's VMM can write the whole link page, so no value read from it is
 * used as more than a set of signal bits.
 */
#include <linux/eventfd.h>
#include <linux/file.h>
#include <linux/interrupt.h>
#include <linux/io.h>
#include <linux/miscdevice.h>
#include <linux/mm.h>
#include <linux/module.h>
#include <linux/of.h>
#include <linux/platform_device.h>
#include <linux/poll.h>

#include "sel4_virt.h"

#define SIGNALS 32

struct call {
	struct link *link;
	struct eventfd_ctx *eventfd;
	wait_queue_entry_t waiter;
	poll_table table;
	u32 bit;
};

struct link {
	struct miscdevice link_device;
	struct miscdevice window_device;
	phys_addr_t page_address;
	void *page;
	u64 window_base;
	u64 window_size;
	u32 peer;
	unsigned long is_open;
	struct mutex bind_lock;
	/* Two locks, as a call arrives under an eventfd's lock and a kick takes one. */
	spinlock_t kick_lock;
	spinlock_t call_lock;
	struct eventfd_ctx *kicks[SIGNALS];
	struct call calls[SIGNALS];
};

static u32 *word(struct link *link, size_t offset)
{
	return link->page + offset;
}

static void ring_doorbell(u32 peer)
{
	register u64 x0 asm("x0") = peer;
	register u64 x7 asm("x7") = SEL4_VIRT_HYPERCALL_DOORBELL;

	asm volatile("hvc #0" : : "r"(x0), "r"(x7) : "memory");
}

static void deliver_kicks(struct link *link)
{
	unsigned long pending, signal;
	u32 raised;

	guard(spinlock_irqsave)(&link->kick_lock);
	raised = virt_load_acquire(word(link, SEL4_VIRT_KICKS_RAISED));
	pending = raised ^ READ_ONCE(*word(link, SEL4_VIRT_KICKS_TAKEN));
	if (!pending)
		return;
	/* Taken before the backend reads the ring, or the next kick could be dropped. */
	virt_store_mb(*word(link, SEL4_VIRT_KICKS_TAKEN), raised);
	for_each_set_bit(signal, &pending, SIGNALS)
		if (link->kicks[signal])
			eventfd_signal(link->kicks[signal]);
}

static irqreturn_t link_interrupt(int irq, void *link)
{
	deliver_kicks(link);
	/* The links of one guest share an edge, which may find nothing left. */
	return IRQ_HANDLED;
}

static int deliver_call(wait_queue_entry_t *waiter, unsigned int mode, int sync, void *key)
{
	struct call *call = container_of(waiter, struct call, waiter);
	struct link *link = call->link;
	u32 raised;

	if (!(key_to_poll(key) & EPOLLIN))
		return 0;
	guard(spinlock_irqsave)(&link->call_lock);
	/* The used ring is written before we look whether a call is still pending. */
	virt_mb();
	raised = READ_ONCE(*word(link, SEL4_VIRT_CALLS_RAISED));
	if ((raised ^ READ_ONCE(*word(link, SEL4_VIRT_CALLS_TAKEN))) & call->bit)
		return 0;
	virt_store_release(word(link, SEL4_VIRT_CALLS_RAISED), raised ^ call->bit);
	ring_doorbell(link->peer);
	return 0;
}

static void watch_eventfd(struct file *file, wait_queue_head_t *queue, poll_table *table)
{
	add_wait_queue(queue, &container_of(table, struct call, table)->waiter);
}

static void bind_call(struct link *link, u32 signal, struct file *file, struct eventfd_ctx *eventfd)
{
	struct call *call = &link->calls[signal];

	call->link = link;
	call->eventfd = eventfd;
	call->bit = BIT(signal);
	init_waitqueue_func_entry(&call->waiter, deliver_call);
	init_poll_funcptr(&call->table, watch_eventfd);
	vfs_poll(file, &call->table);
}

static struct link *link_of(struct file *file)
{
	return container_of(file->private_data, struct link, link_device);
}

static long link_ioctl(struct file *file, unsigned int command, unsigned long argument)
{
	struct link *link = link_of(file);
	struct file *eventfd_file __free(fput) = NULL;
	struct sel4_virt_binding binding;
	struct eventfd_ctx *eventfd;
	bool is_kick = command == SEL4_VIRT_BIND_KICK;

	if (!is_kick && command != SEL4_VIRT_BIND_CALL)
		return -ENOTTY;
	if (copy_from_user(&binding, (void __user *)argument, sizeof(binding)))
		return -EFAULT;
	if (binding.signal >= SIGNALS)
		return -EINVAL;

	guard(mutex)(&link->bind_lock);
	if (is_kick ? link->kicks[binding.signal] : link->calls[binding.signal].eventfd)
		return -EBUSY;
	eventfd_file = fget(binding.eventfd);
	if (!eventfd_file)
		return -EBADF;
	eventfd = eventfd_ctx_fileget(eventfd_file);
	if (IS_ERR(eventfd))
		return PTR_ERR(eventfd);

	if (is_kick) {
		scoped_guard(spinlock_irqsave, &link->kick_lock)
			link->kicks[binding.signal] = eventfd;
	} else {
		bind_call(link, binding.signal, eventfd_file, eventfd);
	}
	return 0;
}

static int link_open(struct inode *inode, struct file *file)
{
	struct link *link = link_of(file);

	if (test_and_set_bit(0, &link->is_open))
		return -EBUSY;
	/* A signal left over from an earlier boot would hide every later one. */
	deliver_kicks(link);
	ring_doorbell(link->peer);
	return 0;
}

static int link_release(struct inode *inode, struct file *file)
{
	struct link *link = link_of(file);

	for (int signal = 0; signal < SIGNALS; signal++) {
		struct call *call = &link->calls[signal];
		struct eventfd_ctx *kick = NULL;
		u64 count;

		scoped_guard(spinlock_irqsave, &link->kick_lock)
			swap(kick, link->kicks[signal]);
		if (kick)
			eventfd_ctx_put(kick);
		if (call->eventfd) {
			eventfd_ctx_remove_wait_queue(call->eventfd, &call->waiter, &count);
			eventfd_ctx_put(call->eventfd);
			call->eventfd = NULL;
		}
	}
	clear_bit(0, &link->is_open);
	return 0;
}

static int link_mmap(struct file *file, struct vm_area_struct *area)
{
	return vm_iomap_memory(area, link_of(file)->page_address, PAGE_SIZE);
}

static const struct file_operations link_operations = {
	.owner = THIS_MODULE,
	.open = link_open,
	.release = link_release,
	.unlocked_ioctl = link_ioctl,
	.mmap = link_mmap,
};

static struct link *window_of(struct file *file)
{
	return container_of(file->private_data, struct link, window_device);
}

/* Real pages, not a raw PFN mapping, so that direct I/O and vhost can pin them. */
static vm_fault_t window_fault(struct vm_fault *fault)
{
	struct link *link = window_of(fault->vma->vm_file);

	if (fault->pgoff >= PHYS_PFN(link->window_size))
		return VM_FAULT_SIGBUS;
	fault->page = pfn_to_page(PHYS_PFN(link->window_base) + fault->pgoff);
	get_page(fault->page);
	return 0;
}

static const struct vm_operations_struct window_area_operations = {
	.fault = window_fault,
};

static int window_mmap(struct file *file, struct vm_area_struct *area)
{
	area->vm_ops = &window_area_operations;
	vm_flags_set(area, VM_DONTEXPAND | VM_DONTDUMP);
	return 0;
}

/* Backends find a memory region's size by seeking to its end. */
static loff_t window_llseek(struct file *file, loff_t offset, int whence)
{
	return fixed_size_llseek(file, offset, whence, window_of(file)->window_size);
}

static const struct file_operations window_operations = {
	.owner = THIS_MODULE,
	.llseek = window_llseek,
	.mmap = window_mmap,
};

static void remove_device(void *device)
{
	misc_deregister(device);
}

static int add_device(struct device *parent, struct miscdevice *device, const char *label,
		      const char *role, const struct file_operations *operations)
{
	device->minor = MISC_DYNAMIC_MINOR;
	device->parent = parent;
	device->fops = operations;
	device->name = devm_kasprintf(parent, GFP_KERNEL, "sel4-virt/%s/%s", label, role);
	if (!device->name)
		return -ENOMEM;
	return misc_register(device) ?: devm_add_action_or_reset(parent, remove_device, device);
}

static int link_probe(struct platform_device *platform)
{
	struct device *parent = &platform->dev;
	struct device_node *node = parent->of_node;
	struct resource *page = platform_get_resource(platform, IORESOURCE_MEM, 0);
	struct link *link = devm_kzalloc(parent, sizeof(*link), GFP_KERNEL);
	int irq = platform_get_irq(platform, 0);
	const char *label;

	if (!link)
		return -ENOMEM;
	if (irq < 0)
		return irq;
	if (!page || of_property_read_string(node, "label", &label) ||
	    of_property_read_u32(node, "trestle,peer", &link->peer) ||
	    of_property_read_u64_index(node, "trestle,window", 0, &link->window_base) ||
	    of_property_read_u64_index(node, "trestle,window", 1, &link->window_size))
		return dev_err_probe(parent, -EINVAL, "incomplete link node\n");
	if (!pfn_valid(PHYS_PFN(link->window_base)) ||
	    !pfn_valid(PHYS_PFN(link->window_base + link->window_size - 1)))
		return dev_err_probe(parent, -EINVAL, "the window is not memory\n");

	link->page_address = page->start;
	link->page = devm_memremap(parent, page->start, PAGE_SIZE, MEMREMAP_WB);
	if (IS_ERR(link->page))
		return PTR_ERR(link->page);
	mutex_init(&link->bind_lock);
	spin_lock_init(&link->kick_lock);
	spin_lock_init(&link->call_lock);

	return devm_request_irq(parent, irq, link_interrupt, IRQF_SHARED, label, link) ?:
	       add_device(parent, &link->link_device, label, "link", &link_operations) ?:
	       add_device(parent, &link->window_device, label, "window", &window_operations);
}

static const struct of_device_id link_match[] = {
	{ .compatible = "trestle,link" },
	{}
};
MODULE_DEVICE_TABLE(of, link_match);

static struct platform_driver link_driver = {
	.probe = link_probe,
	.driver = {
		.name = "sel4-virt",
		.of_match_table = link_match,
		/* Open files point into the link, so it must stay bound. */
		.suppress_bind_attrs = true,
	},
};
module_platform_driver(link_driver);

MODULE_DESCRIPTION("Links to the virtio devices of guests on seL4");
MODULE_LICENSE("GPL");
