// Something to debug.

int total;

static void add(int term)
{
	total += term;
}

int main(void)
{
	for (int term = 1; term <= 3; term++)
		add(term);
	return total;
}
