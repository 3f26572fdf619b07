/* Runs passes that `builds.py` sends, for builds that Python cannot load: another CPU's, or a sanitised one.
 * Each block of memory is its own allocation of the exact size, so the sanitiser sees any stray access. */

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "program.h"

static int64_t number(void) {
    int64_t value;
    if (fread(&value, sizeof value, 1, stdin) != 1) exit(0);
    return value;
}

static void *block(int64_t *size) {
    void *data = malloc(*size = number());
    if (fread(data, 1, *size, stdin) != (size_t)*size) exit(1);
    return data;
}

int main(int argc, char **argv) {
    int set = 0;
    while (argc == 2 && poebridge_instruction_set(set) && strcmp(poebridge_instruction_set(set), argv[1])) set++;
    if (argc != 2 || !poebridge_instruction_set(set)) return 2;
    for (;;) {
        Pass pass;
        pass.step_count = number(), pass.row_count = number(), pass.threads = number();
        const int64_t count = number(); /* the steps, the rows, the table, and then the tensors' storages */
        int64_t sizes[count];
        char *blocks[count];
        for (int64_t i = 0; i < count; i++) blocks[i] = block(sizes + i);
        Tensor *tensors = (Tensor *)blocks[2];
        for (size_t i = 0; i < sizes[2] / sizeof *tensors; i++) {
            char *storage = blocks[3 + number()];
            tensors[i].data = storage + number();
        }
        pass.steps = (Step *)blocks[0], pass.rows = (Row *)blocks[1], pass.tensors = tensors;
        if (poebridge_run(set, &pass)) return 1;
        for (int64_t i = 0; i < count; i++) {
            if (i >= 3) fwrite(blocks[i], 1, sizes[i], stdout);
            free(blocks[i]);
        }
        fflush(stdout);
    }
}
