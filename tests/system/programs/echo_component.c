/* Answers each ring with the first ID byte of its GPIO controller, added to what it was sent. */
#include <microkit.h>
#include <stdint.h>

uintptr_t wire, gpio;

void init(void)
{
}

void notified(microkit_channel channel)
{
	volatile uint32_t *words = (volatile uint32_t *)wire;

	words[1] = words[0] + *(volatile uint32_t *)(gpio + 0xfe0);
	microkit_notify(channel);
}
