/* SPDX-License-Identifier: GPL-2.0-only WITH Linux-syscall-note */
/* The sel4-virt-sys crate defines this ABI, and its tests check this file. */
#ifndef SEL4_VIRT_H
#define SEL4_VIRT_H

#include <linux/ioctl.h>
#include <linux/types.h>

#define SEL4_VIRT_KICKS_RAISED 4
#define SEL4_VIRT_CALLS_TAKEN 8
#define SEL4_VIRT_GUEST_IS_BUSY 20
#define SEL4_VIRT_CALLS_RAISED 2052
#define SEL4_VIRT_KICKS_TAKEN 2056
#define SEL4_VIRT_WATCHING 2064

#define SEL4_VIRT_INTERRUPTS_RAISED 0
#define SEL4_VIRT_INTERRUPTS_TAKEN 4
#define SEL4_VIRT_INTERRUPTS_FINISHED 8
#define SEL4_VIRT_POLLING 12
#define SEL4_VIRT_HAS_IDLED 16
#define SEL4_VIRT_WAKE_AT 24

#define SEL4_VIRT_HYPERCALL_DOORBELL 0x7472
#define SEL4_VIRT_HYPERCALL_WAIT 0x7473

struct sel4_virt_binding {
	__u32 signal;
	__s32 eventfd;
};

struct sel4_virt_ring {
	__u32 signal;
	__u32 is_present;
	__u64 available_index;
	__u64 available_event;
	__u64 used_index;
};

#define SEL4_VIRT_BIND_KICK _IOW(0xb8, 1, struct sel4_virt_binding)
#define SEL4_VIRT_BIND_CALL _IOW(0xb8, 2, struct sel4_virt_binding)
#define SEL4_VIRT_SET_RING _IOW(0xb8, 3, struct sel4_virt_ring)
#define SEL4_VIRT_WRAP_IMAGE _IO(0xb8, 4)

#endif
