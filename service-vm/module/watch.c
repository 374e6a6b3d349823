// SPDX-License-Identifier: GPL-2.0-only
/*
 * Watching the guests' queues, for a service VM that has a core to itself.
 *
 * While the VM watches, its idle loop finds new requests in the available
 * rings. Drivers are told not to kick, and VMMs not to pass on a kick that
 * comes anyway. A backend may ask for kicks at any time, which does no harm.
 *
 * A call is held back while its guest is busy and has more requests in flight
 * on that queue, so that one interrupt covers a batch.
 *
 * A guest can write its rings, so an index is only compared with another.
 * The VM has one CPU, and all but set_ring() runs with interrupts off.
 */
#include <linux/io.h>
#include <linux/sched/clock.h>
#include <linux/uaccess.h>

#include "link.h"

/* A driver cannot get this far ahead in one batch. */
#define OUT_OF_REACH 0x8000
#define HOLD_NANOSECONDS (4 * NSEC_PER_MSEC)

static __le16 *window_word(struct link *link, u64 offset)
{
	if (offset >= link->window_size || !IS_ALIGNED(offset, sizeof(__le16)))
		return NULL;
	return phys_to_virt(link->window_base + offset);
}

long set_ring(struct link *link, const void __user *argument)
{
	struct sel4_virt_ring request;
	struct ring ring = {};

	if (copy_from_user(&request, argument, sizeof(request)))
		return -EFAULT;
	if (request.signal >= SIGNALS)
		return -EINVAL;

	guard(spinlock_irqsave)(&link->kick_lock);
	__clear_bit(request.signal, &link->watchable);
	if (!request.is_present)
		return 0;
	ring.available_index = window_word(link, request.available_index);
	ring.available_event = window_word(link, request.available_event);
	ring.used_index = window_word(link, request.used_index);
	if (!ring.available_index || !ring.available_event || !ring.used_index ||
	    !link->kicks[request.signal])
		return -EINVAL;
	link->rings[request.signal] = ring;
	__set_bit(request.signal, &link->watchable);
	return 0;
}

static bool is_mid_batch(struct link *link, unsigned long signal)
{
	struct ring *ring = &link->rings[signal];

	return test_bit(signal, &link->watchable) &&
	       READ_ONCE(*word(link, SEL4_VIRT_GUEST_IS_BUSY)) &&
	       READ_ONCE(*ring->available_index) != READ_ONCE(*ring->used_index);
}

bool hold_call(struct link *link, u32 bit)
{
	struct service *service = link->service;

	if (!service->is_watching || !is_mid_batch(link, __ffs(bit)))
		return false;
	if (!service->hold_until)
		service->hold_until = local_clock() + HOLD_NANOSECONDS;
	link->held |= bit;
	return true;
}

void release_calls(struct service *service, bool is_time_up)
{
	bool holds_any = false;
	unsigned long signal;
	struct link *link;

	if (!service->hold_until)
		return;
	list_for_each_entry(link, &service->links, list) {
		for_each_set_bit(signal, &link->held, SIGNALS) {
			if (!is_time_up && is_mid_batch(link, signal))
				continue;
			__clear_bit(signal, &link->held);
			raise_calls(link, BIT(signal));
		}
		holds_any |= link->held;
	}
	if (!holds_any)
		service->hold_until = 0;
}

static void set_watching(struct service *service, bool is_watching)
{
	u16 distance = is_watching ? OUT_OF_REACH : 0;
	unsigned long signal;
	struct link *link;

	service->is_watching = is_watching;
	list_for_each_entry(link, &service->links, list) {
		WRITE_ONCE(*word(link, SEL4_VIRT_WATCHING), is_watching);
		for_each_set_bit(signal, &link->watchable, SIGNALS) {
			struct ring *ring = &link->rings[signal];

			WRITE_ONCE(*ring->available_event, cpu_to_le16(ring->seen + distance));
		}
	}
}

void start_watching(struct service *service)
{
	set_watching(service, true);
}

bool deliver_requests(struct service *service)
{
	bool any = deliver_all_kicks(service);
	unsigned long signal;
	struct link *link;

	list_for_each_entry(link, &service->links, list) {
		for_each_set_bit(signal, &link->watchable, SIGNALS) {
			struct ring *ring = &link->rings[signal];
			u16 index = le16_to_cpu(READ_ONCE(*ring->available_index));

			if (index == ring->seen)
				continue;
			ring->seen = index;
			eventfd_signal(link->kicks[signal]);
			any = service->has_worked = true;
		}
	}
	return any;
}

bool stop_watching(struct service *service)
{
	bool any;

	if (!service->is_watching)
		return false;
	release_calls(service, true);
	/* What turns up after this is new to its backend, which will ask for the next kick itself. */
	any = deliver_requests(service);
	set_watching(service, false);
	/* Either a guest sees that it has to kick, or we see its request. */
	virt_mb();
	return deliver_requests(service) || any;
}
