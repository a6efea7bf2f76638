/* CRC32C, alone or fused with a copy. The state is the raw register: callers do any inversion. */
#ifndef KVFERRY_CRC32C_H
#define KVFERRY_CRC32C_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef struct {
    const char *name;
    bool (*usable)(void);
    uint32_t (*sum)(uint32_t state, const uint8_t *source, size_t size);
    uint32_t (*copy)(uint32_t state, uint8_t *target, const uint8_t *source, size_t size);
    /* Like copy, but past the CPU's caches where it can. Call crc32c_flush before publishing. */
    uint32_t (*stream)(uint32_t state, uint8_t *target, const uint8_t *source, size_t size);
} Crc32c;

/* Every kernel in this build, fastest first, ended by one without a name. */
extern const Crc32c crc32c_kernels[];

/* The fastest kernel that this CPU runs. Set by crc32c_init. */
extern const Crc32c *crc32c;

void crc32c_init(void);
void crc32c_flush(void);

#endif
