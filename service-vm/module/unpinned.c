// SPDX-License-Identifier: GPL-2.0-only
/*
 * Direct I/O between a disk image and a window, without pinning.
 *
 * Linux pins, dirties and releases each page of a direct transfer, which is
 * most of the cost of a large one. A window's pages never move or go away. So
 * a backend may wrap its image in a file that hands those pages straight down.
 *
 * The wrapper allows nothing new: its caller has the image open, and the
 * window mapped.
 */
#include <linux/anon_inodes.h>
#include <linux/bvec.h>
#include <linux/file.h>
#include <linux/module.h>
#include <linux/slab.h>
#include <linux/uio.h>

#include "link.h"

struct transfer {
	struct kiocb to_image;
	struct kiocb *from_caller;
	/* A transfer may complete while the file system is still submitting it. */
	refcount_t users;
	struct bio_vec pieces[];
};

static void put_transfer(struct transfer *transfer)
{
	if (refcount_dec_and_test(&transfer->users))
		kfree(transfer);
}

static void complete_transfer(struct kiocb *to_image, long result)
{
	struct transfer *transfer = container_of(to_image, struct transfer, to_image);
	struct kiocb *from_caller = transfer->from_caller;

	if (to_image->ki_flags & IOCB_WRITE)
		kiocb_end_write(to_image);
	put_transfer(transfer);
	from_caller->ki_complete(from_caller, result);
}

/* Returns the number of pieces. Each buffer must lie within one mapping of a window. */
static long find_pieces(struct iov_iter *buffers, struct bio_vec *pieces)
{
	vm_flags_t access = iov_iter_rw(buffers) == WRITE ? VM_READ : VM_WRITE;
	const struct iovec *buffer = iter_iov(buffers);
	size_t skip = buffers->iov_offset, left = iov_iter_count(buffers);
	struct vm_area_struct *area = NULL;
	long count = 0;

	for (; left; buffer++, skip = 0) {
		unsigned long start = (unsigned long)buffer->iov_base + skip;
		size_t len = iter_is_ubuf(buffers) ? left : min(buffer->iov_len - skip, left);
		struct page *page;

		if (!len)
			continue;
		if (!area || !in_range(start, area->vm_start, area->vm_end - area->vm_start))
			area = vma_lookup(current->mm, start);
		page = area ? window_page(area, start) : NULL;
		if (!page || !(area->vm_flags & access) || len > area->vm_end - start)
			return -EFAULT;
		bvec_set_page(&pieces[count++], page, len, offset_in_page(start));
		left -= len;
	}
	return count;
}

static ssize_t start_transfer(struct kiocb *from_caller, struct iov_iter *buffers)
{
	struct file *image = from_caller->ki_filp->private_data;
	bool is_write = iov_iter_rw(buffers) == WRITE;
	struct transfer *transfer;
	struct iov_iter pieces;
	struct kiocb *to_image;
	ssize_t result;

	if (!user_backed_iter(buffers))
		return -EINVAL;
	transfer = kmalloc(struct_size(transfer, pieces, buffers->nr_segs), GFP_KERNEL);
	if (!transfer)
		return -ENOMEM;
	mmap_read_lock(current->mm);
	result = find_pieces(buffers, transfer->pieces);
	mmap_read_unlock(current->mm);
	if (result <= 0) {
		kfree(transfer);
		return result;
	}

	iov_iter_bvec(&pieces, iov_iter_rw(buffers), transfer->pieces, result, buffers->count);
	transfer->from_caller = from_caller;
	refcount_set(&transfer->users, 2);
	to_image = &transfer->to_image;
	kiocb_clone(to_image, from_caller, image);
	to_image->ki_flags &= ~(IOCB_WRITE | IOCB_DIO_CALLER_COMP);
	to_image->ki_flags |= image->f_iocb_flags | (is_write ? IOCB_WRITE : 0);
	if (!is_sync_kiocb(from_caller))
		to_image->ki_complete = complete_transfer;

	result = is_write ? vfs_iocb_iter_write(image, to_image, &pieces) :
			    vfs_iocb_iter_read(image, to_image, &pieces);
	if (result == -EIOCBQUEUED) {
		put_transfer(transfer);
		return result;
	}
	if (result > 0) {
		from_caller->ki_pos += result;
		iov_iter_advance(buffers, result);
	}
	kfree(transfer);
	return result;
}

static int release_wrapper(struct inode *inode, struct file *wrapper)
{
	fput(wrapper->private_data);
	return 0;
}

static const struct file_operations wrapper_operations = {
	.owner = THIS_MODULE,
	.fop_flags = FOP_DIO_PARALLEL_WRITE,
	.read_iter = start_transfer,
	.write_iter = start_transfer,
	.release = release_wrapper,
};

static long wrap_image(struct file *device, unsigned int command, unsigned long image_number)
{
	struct file *image __free(fput) = NULL;
	struct file *wrapper;
	int number;

	if (command != SEL4_VIRT_WRAP_IMAGE)
		return -ENOTTY;
	image = fget(image_number);
	if (!image)
		return -EBADF;
	/* A wrapper cannot be wrapped, as it lacks this flag. */
	if (!(image->f_flags & O_DIRECT) || !(image->f_mode & FMODE_CAN_ODIRECT))
		return -EINVAL;

	number = get_unused_fd_flags(O_CLOEXEC);
	if (number < 0)
		return number;
	wrapper = anon_inode_create_getfile("[sel4-virt-image]", &wrapper_operations, image, O_RDWR,
					    NULL);
	if (IS_ERR(wrapper)) {
		put_unused_fd(number);
		return PTR_ERR(wrapper);
	}
	/* io_uring then retries it, and limits its threads, as it would for the image. */
	file_inode(wrapper)->i_mode |= S_IFREG;
	wrapper->f_iocb_flags |= IOCB_DIRECT;
	wrapper->f_mode |= FMODE_PREAD | FMODE_PWRITE | (image->f_mode & FMODE_NOWAIT);
	/* The wrapper has our reference. */
	image = NULL;
	fd_install(number, wrapper);
	return number;
}

static const struct file_operations device_operations = {
	.owner = THIS_MODULE,
	.unlocked_ioctl = wrap_image,
};

static struct miscdevice device = {
	.minor = MISC_DYNAMIC_MINOR,
	.name = "sel4-virt-unpinned",
	.mode = 0444,
	.fops = &device_operations,
};

int add_unpinned_device(void)
{
	return misc_register(&device);
}
