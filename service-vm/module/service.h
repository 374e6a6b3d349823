/* SPDX-License-Identifier: GPL-2.0-only */
#ifndef SEL4_VIRT_SERVICE_H
#define SEL4_VIRT_SERVICE_H

#include <linux/cpuidle.h>
#include <linux/device.h>
#include <linux/interrupt.h>
#include <linux/list.h>

#include "sel4_virt.h"

struct service {
	/* The page shared with this VM's VMM. */
	void *events;
	struct list_head links;
	struct irq_domain *domain;
	raw_spinlock_t lock;
	struct cpuidle_driver idle_driver;
	struct tasklet_struct tasklet;
	unsigned long last_jiffies;
	u64 last_tick;
	bool may_spin;
	bool is_watching;
	/* There has been a kick or a call since the idle loop last looked. */
	bool has_worked;
	/* An interrupt is finished, and the VMM has not been told. */
	bool owes_doorbell;
	u64 spin_until;
	/* Zero if no call is held back. */
	u64 hold_until;
};

static inline u32 *page_word(void *page, size_t offset)
{
	return page + offset;
}

/* While this holds, the VM will soon exit, and its VMM look at what is pending. */
static inline bool is_polling(struct service *service)
{
	return READ_ONCE(*page_word(service->events, SEL4_VIRT_POLLING));
}

static inline void hypercall(u64 number)
{
	register u64 x7 asm("x7") = number;

	asm volatile("hvc #0" : : "r"(x7) : "memory");
}

static inline void ring_doorbell(struct service *service)
{
	service->owes_doorbell = false;
	hypercall(SEL4_VIRT_HYPERCALL_DOORBELL);
}

int init_window_mapping(void);
int add_unpinned_device(void);
int add_link(struct service *service, struct device *parent, struct device_node *node);
void start_watching(struct service *service);
void release_calls(struct service *service, bool is_time_up);

/* Each returns whether it has woken a backend. */
bool deliver_all_kicks(struct service *service);
bool deliver_requests(struct service *service);
bool stop_watching(struct service *service);

#endif
