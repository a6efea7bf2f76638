/* CRC32C, alone or fused with a copy. The state is the raw register: callers do any inversion. */
#ifndef KVFERRY_CRC32C_H
#define KVFERRY_CRC32C_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* A stretch of input. `next` is where the input goes on, and is only prefetched: a cache's pieces
 * lie far apart, and the CPU cannot guess the next one. */
typedef struct {
    const uint8_t *bytes;
    size_t size;
    const uint8_t *next;
} Input;

typedef uint32_t (*Copier)(uint32_t state, Input input, uint8_t *target);

typedef struct {
    const char *name;
    bool (*usable)(void);
    uint32_t (*sum)(uint32_t state, Input input);
    Copier copy;
    /* Like copy, but past the CPU's caches where it can. Call crc32c_flush before publishing. */
    Copier stream;
} Crc32c;

/* Every kernel in this build, fastest first, ended by one without a name. */
extern const Crc32c crc32c_kernels[];

/* The fastest kernel that this CPU runs. Set by crc32c_init. */
extern const Crc32c *crc32c;

void crc32c_init(void);
void crc32c_flush(void);

#endif
