/* Answers each ring with the first ID byte of its GPIO controller, added to what it was sent. */
#include <microkit.h>
#include <stdint.h>

#define LOG_CHANNEL 3
#define FAULT 0xdead

struct log {
	_Atomic uint32_t written, read;
	char bytes[16384];
};

uintptr_t wire, gpio;
struct log *log_ring;

static void say(const char *text)
{
	for (; *text && log_ring->written - log_ring->read < sizeof(log_ring->bytes); text++) {
		log_ring->bytes[log_ring->written % sizeof(log_ring->bytes)] = *text;
		log_ring->written = log_ring->written + 1;
	}
	microkit_notify(LOG_CHANNEL);
}

void init(void)
{
	say("ready\n");
}

void notified(microkit_channel channel)
{
	volatile uint32_t *words = (volatile uint32_t *)wire;

	if (words[0] == FAULT) {
		say("told to fault\n");
		*(volatile uint32_t *)(wire - 4) = 0;
	}
	words[1] = words[0] + *(volatile uint32_t *)(gpio + 0xfe0);
	microkit_notify(channel);
}
