// SPDX-License-Identifier: GPL-2.0-only
/*
 * The service VM's end of each link. It turns kicks into eventfds and eventfds
 * into calls, and hands out the link page and the window for mapping.
 *
 * The guest's VMM can write the whole link page, so no value read from it is
 * used as more than a set of signal bits.
 */
#include <linux/anon_inodes.h>
#include <linux/file.h>
#include <linux/io.h>
#include <linux/mm.h>
#include <linux/module.h>
#include <linux/of.h>
#include <linux/pagemap.h>

#include "link.h"

#define FAULT_BYTES SZ_512K

static bool deliver_kicks(struct link *link)
{
	unsigned long pending, signal;
	u32 raised;

	guard(spinlock_irqsave)(&link->kick_lock);
	raised = virt_load_acquire(word(link, SEL4_VIRT_KICKS_RAISED));
	pending = raised ^ READ_ONCE(*word(link, SEL4_VIRT_KICKS_TAKEN));
	if (!pending)
		return false;
	/* Taken before the backend reads the ring, or the next kick could be dropped. */
	virt_store_mb(*word(link, SEL4_VIRT_KICKS_TAKEN), raised);
	for_each_set_bit(signal, &pending, SIGNALS)
		if (link->kicks[signal])
			eventfd_signal(link->kicks[signal]);
	return true;
}

bool deliver_all_kicks(struct service *service)
{
	struct link *link;
	bool any = false;

	list_for_each_entry(link, &service->links, list)
		any |= deliver_kicks(link);
	service->has_worked |= any;
	return any;
}

void raise_calls(struct link *link, u32 calls)
{
	u32 raised;

	guard(spinlock_irqsave)(&link->call_lock);
	/* The used ring is written before we look whether a call is still pending. */
	virt_mb();
	raised = READ_ONCE(*word(link, SEL4_VIRT_CALLS_RAISED));
	calls &= ~(raised ^ READ_ONCE(*word(link, SEL4_VIRT_CALLS_TAKEN)));
	if (!calls)
		return;
	virt_store_release(word(link, SEL4_VIRT_CALLS_RAISED), raised ^ calls);
	/* A guest on this core could not run before the rest of our batch anyway. */
	if (!link->shares_core || !is_polling(link->service))
		ring_doorbell(link->service);
	link->service->has_worked = true;
}

/* Called with interrupts off. */
static int deliver_call(wait_queue_entry_t *waiter, unsigned int mode, int sync, void *key)
{
	struct call *call = container_of(waiter, struct call, waiter);

	if (key_to_poll(key) & EPOLLIN && !hold_call(call->link, call->bit))
		raise_calls(call->link, call->bit);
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

	if (command == SEL4_VIRT_SET_RING)
		return set_ring(link, (void __user *)argument);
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
	ring_doorbell(link->service);
	return 0;
}

static int link_release(struct inode *inode, struct file *file)
{
	struct link *link = link_of(file);

	scoped_guard(spinlock_irqsave, &link->kick_lock)
		link->watchable = 0;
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

/* Linux pins a page that belongs to no mapping only by its slow path. */
static const struct address_space_operations window_mapping_operations = {
	.dirty_folio = noop_dirty_folio,
};
static struct address_space window_mapping;

/* A shared futex is named by its page's inode and index. Linux waits for ever for an inode. */
int init_window_mapping(void)
{
	static const struct file_operations no_operations;
	struct file *holder = anon_inode_getfile("[sel4-virt]", &no_operations, NULL, O_RDWR);

	if (IS_ERR(holder))
		return PTR_ERR(holder);
	address_space_init_once(&window_mapping);
	window_mapping.a_ops = &window_mapping_operations;
	window_mapping.host = file_inode(holder);
	return 0;
}

static struct link *window_of(struct file *file)
{
	return container_of(file->private_data, struct link, window_device);
}

/*
 * Real pages, not a raw PFN mapping, so that direct I/O and vhost can pin them.
 * A guest's buffers wander over its memory, so a fault maps their neighbours too.
 */
static vm_fault_t window_fault(struct vm_fault *fault)
{
	struct vm_area_struct *area = fault->vma;
	struct link *link = window_of(area->vm_file);
	unsigned long start = max(ALIGN_DOWN(fault->address, FAULT_BYTES), area->vm_start);
	unsigned long end = min(ALIGN(fault->address + 1, FAULT_BYTES), area->vm_end);
	unsigned long first = PHYS_PFN(link->window_base) + linear_page_index(area, start);
	unsigned long count = PHYS_PFN(end - start);
	struct page *pages[FAULT_BYTES / PAGE_SIZE];
	int error;

	/* Dirty from the start, or each page's first write would fault again. */
	WRITE_ONCE(area->vm_page_prot, pte_pgprot(pte_mkdirty(pfn_pte(0, area->vm_page_prot))));
	for (unsigned long i = 0; i < count; i++) {
		pages[i] = pfn_to_page(first + i);
		WRITE_ONCE(pages[i]->index, first + i);
		WRITE_ONCE(pages[i]->mapping, &window_mapping);
	}
	error = vm_insert_pages(area, start, pages, &count);
	if (error == -EBUSY)
		return vmf_insert_page(area, fault->address,
				       pfn_to_page(PHYS_PFN(link->window_base) + fault->pgoff));
	return error ? vmf_error(error) : VM_FAULT_NOPAGE;
}

static const struct vm_operations_struct window_area_operations = {
	.fault = window_fault,
};

/* Null unless the area maps a window. */
struct page *window_page(struct vm_area_struct *area, unsigned long address)
{
	if (area->vm_ops != &window_area_operations)
		return NULL;
	return pfn_to_page(PHYS_PFN(window_of(area->vm_file)->window_base) +
			   linear_page_index(area, address));
}

static int window_mmap(struct file *file, struct vm_area_struct *area)
{
	u64 pages = PHYS_PFN(window_of(file)->window_size);

	if (!(area->vm_flags & VM_SHARED) || area->vm_pgoff > pages ||
	    vma_pages(area) > pages - area->vm_pgoff)
		return -EINVAL;
	area->vm_ops = &window_area_operations;
	vm_flags_set(area, VM_MIXEDMAP | VM_DONTEXPAND | VM_DONTDUMP);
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

int add_link(struct service *service, struct device *parent, struct device_node *node)
{
	struct link *link = devm_kzalloc(parent, sizeof(*link), GFP_KERNEL);
	const char *label;

	if (!link)
		return -ENOMEM;
	if (of_property_read_string(node, "label", &label) ||
	    of_property_read_u64(node, "trestle,page", &link->page_address) ||
	    of_property_read_u64_index(node, "trestle,window", 0, &link->window_base) ||
	    of_property_read_u64_index(node, "trestle,window", 1, &link->window_size) ||
	    !pfn_valid(PHYS_PFN(link->window_base)) ||
	    !pfn_valid(PHYS_PFN(link->window_base + link->window_size - 1)))
		return -EINVAL;

	link->page = devm_memremap(parent, link->page_address, PAGE_SIZE, MEMREMAP_WB);
	if (IS_ERR(link->page))
		return PTR_ERR(link->page);
	link->service = service;
	link->shares_core = of_property_read_bool(node, "trestle,shares-core");
	mutex_init(&link->bind_lock);
	spin_lock_init(&link->kick_lock);
	spin_lock_init(&link->call_lock);
	list_add_tail(&link->list, &service->links);

	return add_device(parent, &link->link_device, label, "link", &link_operations) ?:
	       add_device(parent, &link->window_device, label, "window", &window_operations);
}
