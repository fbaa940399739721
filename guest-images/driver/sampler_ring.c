// SPDX-License-Identifier: MIT OR GPL-2.0-only
/* A ring of sample blocks, as the linked tables that the device walks. */

#include <linux/gfp.h>
#include <linux/io.h>

#include "sampler.h"

#define TABLE_ENTRIES		(PV_SAMPLER_BLOCK_SIZE / sizeof(u64))
/* The last entry is for the link. */
#define BLOCKS_PER_TABLE	(TABLE_ENTRIES - 1)

static_assert(PV_SAMPLER_BLOCK_SIZE == PAGE_SIZE);

static size_t tables_size(unsigned int capacity)
{
	return DIV_ROUND_UP(capacity, BLOCKS_PER_TABLE) * PAGE_SIZE;
}

static u64 *table_entry(const struct vsf_ring *ring, unsigned int index)
{
	return ring->tables + index / BLOCKS_PER_TABLE * TABLE_ENTRIES + index % BLOCKS_PER_TABLE;
}

/* All the tables are made at once, so that growing the ring needs only blocks. */
int vsf_ring_init(struct vsf_ring *ring, unsigned int capacity)
{
	u64 *tables = alloc_pages_exact(tables_size(capacity), GFP_KERNEL | __GFP_NOWARN);

	if (!tables)
		return -ENOMEM;
	*ring = (struct vsf_ring){ .tables = tables, .capacity = capacity };
	return 0;
}

void vsf_ring_free_tables(struct vsf_ring *ring)
{
	if (ring->tables)
		free_pages_exact(ring->tables, tables_size(ring->capacity));
	*ring = (struct vsf_ring){};
}

void vsf_ring_append(struct vsf_ring *ring, void *block)
{
	u64 *entry = table_entry(ring, ring->blocks);

	if (ring->blocks && ring->blocks % BLOCKS_PER_TABLE == 0)
		entry[-1] = virt_to_phys(entry) | PV_SAMPLER_TABLE_LINK;
	entry[0] = virt_to_phys(block);
	entry[1] = virt_to_phys(ring->tables) | PV_SAMPLER_TABLE_LINK;
	ring->blocks++;
}

/* @index may run past the end, and then wraps. */
void *vsf_ring_block(const struct vsf_ring *ring, unsigned int index)
{
	return phys_to_virt(*table_entry(ring, index % ring->blocks));
}

/* Makes @controls start at the block @index. */
void vsf_ring_aim(const struct vsf_ring *ring, unsigned int index,
		  struct pv_sampler_controls *controls)
{
	u64 *entry = table_entry(ring, index % ring->blocks);

	controls->table_entry = virt_to_phys(entry);
	controls->data_entry = *entry;
}
