// SPDX-License-Identifier: GPL-2.0-only
/*
 * How events reach a service VM: kicks, and the interrupts of its real devices.
 *
 * Each interrupt that seL4 injects costs two exits. So the VMM marks events in
 * shared memory, the idle loop picks them up there, and it waits for more in a
 * hypercall. The VMM interrupts the VM only if that has not been idle since its
 * last timer tick. A VM with a core to itself spins for a while before it waits.
 */
#include <clocksource/arm_arch_timer.h>
#include <linux/context_tracking.h>
#include <linux/io.h>
#include <linux/irq.h>
#include <linux/irqdomain.h>
#include <linux/module.h>
#include <linux/of.h>
#include <linux/platform_device.h>
#include <linux/sched/clock.h>

#include "service.h"

#define DEVICE_INTERRUPTS 32
#define SPIN_NANOSECONDS (2 * NSEC_PER_MSEC)
/* An emulator takes a global lock to read the clock. */
#define LOOKS_FOR_EACH_CLOCK_READ 256

/* The VMM keeps each line masked from when it fires until it is finished. */
static void mask_interrupt(struct irq_data *data)
{
}

static void finish_interrupt(struct irq_data *data)
{
	struct service *service = irq_data_get_irq_chip_data(data);
	u32 *finished = page_word(service->events, SEL4_VIRT_INTERRUPTS_FINISHED);
	u32 taken, unfinished;

	guard(raw_spinlock_irqsave)(&service->lock);
	taken = READ_ONCE(*page_word(service->events, SEL4_VIRT_INTERRUPTS_TAKEN));
	unfinished = (taken ^ *finished) & BIT(irqd_to_hwirq(data));
	virt_store_release(finished, *finished ^ unfinished);
	service->owes_doorbell |= unfinished;
	/* Ending the upcall is an exit too. */
	if (unfinished && !is_polling(service) && !in_hardirq())
		ring_doorbell(service);
}

static const struct irq_chip chip = {
	.name = "sel4-virt",
	.irq_mask = mask_interrupt,
	.irq_unmask = finish_interrupt,
};

static int map_interrupt(struct irq_domain *domain, unsigned int irq, irq_hw_number_t line)
{
	irq_set_chip_data(irq, domain->host_data);
	irq_set_chip_and_handler(irq, &chip, handle_level_irq);
	return 0;
}

static const struct irq_domain_ops domain_operations = {
	.map = map_interrupt,
	.xlate = irq_domain_xlate_onecell,
};

static u32 pending_interrupts(struct service *service)
{
	return virt_load_acquire(page_word(service->events, SEL4_VIRT_INTERRUPTS_RAISED)) ^
	       READ_ONCE(*page_word(service->events, SEL4_VIRT_INTERRUPTS_TAKEN));
}

/* Called with interrupts off. */
static void deliver_interrupts(struct service *service)
{
	unsigned long pending = pending_interrupts(service), line;

	*page_word(service->events, SEL4_VIRT_INTERRUPTS_TAKEN) ^= pending;
	/* A line with no driver yet is finished when its driver unmasks it. */
	for_each_set_bit(line, &pending, DEVICE_INTERRUPTS)
		generic_handle_domain_irq(service->domain, line);
}

static irqreturn_t upcall(int irq, void *service)
{
	deliver_interrupts(service);
	stop_watching(service);
	deliver_all_kicks(service);
	return IRQ_HANDLED;
}

static void deliver_later(struct tasklet_struct *tasklet)
{
	guard(irq)();
	deliver_interrupts(container_of(tasklet, struct service, tasklet));
}

static void note_tick(struct service *service)
{
	if (service->last_jiffies != jiffies) {
		service->last_jiffies = jiffies;
		service->last_tick = local_clock();
	}
}

static bool has_work(struct service *service)
{
	return deliver_requests(service) || pending_interrupts(service) || read_sysreg(isr_el1);
}

/* Looks for work until the guests have been quiet for a while. True if there is some. */
static bool spin(struct service *service)
{
	u64 now = local_clock();

	if (service->has_worked)
		service->spin_until = now + SPIN_NANOSECONDS;
	service->has_worked = false;
	if (!is_polling(service) || now >= service->spin_until)
		return stop_watching(service);

	WRITE_ONCE(*page_word(service->events, SEL4_VIRT_HAS_IDLED), true);
	start_watching(service);
	do {
		release_calls(service, now >= service->hold_until);
		for (int look = 0; look < LOOKS_FOR_EACH_CLOCK_READ; look++) {
			if (has_work(service))
				return true;
			release_calls(service, false);
			if (service->owes_doorbell)
				ring_doorbell(service);
			cpu_relax();
		}
		now = local_clock();
	} while (now < service->spin_until);
	return stop_watching(service);
}

static void say_when_to_wake(struct service *service)
{
	u64 control = read_sysreg(cntv_ctl_el0) & (ARCH_TIMER_CTRL_ENABLE | ARCH_TIMER_CTRL_IT_MASK);
	u64 *wake_at = service->events + SEL4_VIRT_WAKE_AT;

	WRITE_ONCE(*wake_at, control == ARCH_TIMER_CTRL_ENABLE ? read_sysreg(cntv_cval_el0) : U64_MAX);
}

static int idle(struct cpuidle_device *cpu, struct cpuidle_driver *driver, int state)
{
	struct service *service = container_of(driver, struct service, idle_driver);
	bool is_busy;

	note_tick(service);
	is_busy = service->may_spin && spin(service);
	if (!is_busy && !deliver_all_kicks(service) && !pending_interrupts(service)) {
		service->owes_doorbell = false;
		say_when_to_wake(service);
		ct_idle_enter();
		hypercall(SEL4_VIRT_HYPERCALL_WAIT);
		ct_idle_exit();
		deliver_all_kicks(service);
	}
	if (!pending_interrupts(service))
		return state;
	/* After a long wait jiffies is stale, until a switch of task restarts the tick. */
	if (local_clock() - service->last_tick < 2 * TICK_NSEC) {
		/* The softirqs that the handlers raise run here too, with no switch of task. */
		local_bh_disable();
		deliver_interrupts(service);
		local_irq_enable();
		local_bh_enable();
		local_irq_disable();
	} else {
		tasklet_hi_schedule(&service->tasklet);
	}
	return state;
}

static int take_over_idle_loop(struct service *service)
{
	/* With more CPUs, the VMM would have to know which of them are polling. */
	if (num_possible_cpus() > 1)
		return 0;
	tasklet_setup(&service->tasklet, deliver_later);
	service->idle_driver.name = KBUILD_MODNAME;
	service->idle_driver.owner = THIS_MODULE;
	/* Both wait alike. Only with two will the governor keep the tick through short waits. */
	service->idle_driver.state_count = 2;
	for (int state = 0; state < 2; state++)
		service->idle_driver.states[state] = (struct cpuidle_state){
			.name = "wait",
			.flags = CPUIDLE_FLAG_RCU_IDLE,
			.target_residency_ns = state * TICK_NSEC,
			.enter = idle,
		};
	return cpuidle_register(&service->idle_driver, NULL);
}

static void remove_domain(void *domain)
{
	irq_domain_remove(domain);
}

static int service_probe(struct platform_device *platform)
{
	struct device *parent = &platform->dev;
	struct resource *page = platform_get_resource(platform, IORESOURCE_MEM, 0);
	struct service *service = devm_kzalloc(parent, sizeof(*service), GFP_KERNEL);
	int irq = platform_get_irq(platform, 0);
	int error;

	if (!service)
		return -ENOMEM;
	if (!page || irq < 0)
		return dev_err_probe(parent, -EINVAL, "incomplete node\n");
	service->events = devm_memremap(parent, page->start, PAGE_SIZE, MEMREMAP_WB);
	if (IS_ERR(service->events))
		return PTR_ERR(service->events);
	INIT_LIST_HEAD(&service->links);
	raw_spin_lock_init(&service->lock);
	service->may_spin = of_property_read_bool(parent->of_node, "trestle,may-spin");

	for_each_child_of_node_scoped(parent->of_node, node) {
		error = add_link(service, parent, node);
		if (error)
			return dev_err_probe(parent, error, "cannot use %pOF\n", node);
	}
	service->domain = irq_domain_add_linear(parent->of_node, DEVICE_INTERRUPTS,
						&domain_operations, service);
	if (!service->domain)
		return -ENOMEM;
	return devm_add_action_or_reset(parent, remove_domain, service->domain) ?:
	       devm_request_irq(parent, irq, upcall, 0, "sel4-virt", service) ?:
	       take_over_idle_loop(service);
}

static const struct of_device_id service_match[] = {
	{ .compatible = "trestle,service" },
	{}
};
MODULE_DEVICE_TABLE(of, service_match);

static struct platform_driver service_driver = {
	.probe = service_probe,
	.driver = {
		.name = "sel4-virt",
		.of_match_table = service_match,
		.suppress_bind_attrs = true,
	},
};

/* There is no exit function: other drivers' interrupts come through this one. */
static int __init sel4_virt_init(void)
{
	int error = init_window_mapping() ?: platform_driver_register(&service_driver) ?:
		    add_unpinned_device();

	/* Those drivers have been waiting, and init needs their devices next. */
	wait_for_device_probe();
	return error;
}
module_init(sel4_virt_init);

MODULE_DESCRIPTION("Links to the virtio devices of guests on seL4");
MODULE_LICENSE("GPL");
