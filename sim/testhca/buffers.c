/* Turns keys and addresses into checked kernel memory, and copies between such buffers. */
#include "data_path.h"

/* The lkey that ends a receive's list of segments. */
#define END_OF_LIST 0x100

bool th_add_region(struct th_buffer *buffer, struct ib_pd *pd, u32 key, u64 address, u64 length,
		   int access)
{
	struct th_mr *mr = xa_load(&th_device(pd->device)->mrs, key >> 8);

	if (!length)
		return true;
	if (!mr || mr->ib.lkey != key || mr->pd != pd || (mr->access & access) != access ||
	    address < mr->iova || length > mr->length || address - mr->iova > mr->length - length)
		return false;
	buffer->pieces[buffer->count++] =
		(struct kvec){ mr->memory.at + (address - mr->iova), length };
	buffer->length += length;
	return true;
}

bool th_add_segments(struct th_buffer *buffer, struct ib_pd *pd, const void *at, const void *end,
		     int access)
{
	const struct mlx5_wqe_data_seg *segment;

	for (segment = at; (const void *)(segment + 1) <= end; segment++) {
		u32 key = be32_to_cpu(segment->lkey), length = be32_to_cpu(segment->byte_count);

		if (key == END_OF_LIST && !length)
			break;
		/* To mlx5, a length of 0 means 2 GiB. */
		if (!th_add_region(buffer, pd, key, be64_to_cpu(segment->addr), length ?: SZ_2G,
				   access))
			return false;
	}
	return true;
}

/* Copies until either buffer ends. */
void th_copy(const struct th_buffer *to, const struct th_buffer *from)
{
	size_t t = 0, f = 0, written = 0, read = 0;

	while (t < to->count && f < from->count) {
		const struct kvec *out = &to->pieces[t], *in = &from->pieces[f];
		size_t size = min3(out->iov_len - written, in->iov_len - read, (size_t)SZ_1M);

		memmove(out->iov_base + written, in->iov_base + read, size);
		/* Under emulation, a gigabyte in one go would trip the soft-lockup detector. */
		cond_resched();
		written += size;
		read += size;
		if (written == out->iov_len) {
			t++;
			written = 0;
		}
		if (read == in->iov_len) {
			f++;
			read = 0;
		}
	}
}
