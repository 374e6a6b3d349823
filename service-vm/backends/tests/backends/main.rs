mod block;
mod daemon;
mod durability;
mod hostile;
mod net;
mod polled;
mod relay;
