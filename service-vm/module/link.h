/* SPDX-License-Identifier: GPL-2.0-only */
#ifndef SEL4_VIRT_LINK_H
#define SEL4_VIRT_LINK_H

#include <linux/eventfd.h>
#include <linux/miscdevice.h>
#include <linux/poll.h>

#include "service.h"

#define SIGNALS 32

struct call {
	struct link *link;
	struct eventfd_ctx *eventfd;
	wait_queue_entry_t waiter;
	poll_table table;
	u32 bit;
};

/* Three words of a queue, in the guest's window. */
struct ring {
	__le16 *available_index;
	__le16 *available_event;
	__le16 *used_index;
	u16 seen;
};

struct link {
	struct service *service;
	struct list_head list;
	struct miscdevice link_device;
	struct miscdevice window_device;
	u64 page_address;
	void *page;
	u64 window_base;
	u64 window_size;
	bool shares_core;
	unsigned long is_open;
	struct mutex bind_lock;
	/* Two locks, as a call arrives under an eventfd's lock and a kick takes one. */
	spinlock_t kick_lock;
	spinlock_t call_lock;
	struct eventfd_ctx *kicks[SIGNALS];
	struct call calls[SIGNALS];
	/* A bit for each of the rings that is valid. Under kick_lock. */
	unsigned long watchable;
	struct ring rings[SIGNALS];
	/* A bit for each call that waits for the end of its guest's batch. */
	unsigned long held;
};

static inline u32 *word(struct link *link, size_t offset)
{
	return page_word(link->page, offset);
}

struct page *window_page(struct vm_area_struct *area, unsigned long address);
void raise_calls(struct link *link, u32 calls);
bool hold_call(struct link *link, u32 bit);
long set_ring(struct link *link, const void __user *argument);

#endif
