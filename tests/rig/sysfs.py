"""A made-up /sys, /proc and /dev with cards, laid out as the kernel's documentation gives them."""


class Sysfs:
    def __init__(self, root):
        self.root = root

    def write(self, path, text):
        (file := self.root / path).parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(text if isinstance(text, bytes) else f"{text}\n".encode())

    def link(self, path, target):
        (link := self.root / path).parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(target)

    def card(self, name, driver, slot=None, **files):
        """Gives its place on the bus."""
        slot = slot or f"0000:0{name[4]}:00.{len(name) - 5}"
        for file, text in (files | {"uevent": f"DRIVER={driver}"}).items():
            self.write(f"sys/devices/{slot}/{file}", text)
        self.link(f"sys/class/drm/{name}/device", self.root / "sys/devices" / slot)
        self.link(f"sys/devices/{slot}/driver", self.root / "sys/bus/pci/drivers" / driver)
        return slot

    def amd(self, name, total, used=0, metrics=None, **files):
        files |= {"gpu_metrics": bytes([120, 0, metrics, 1])} if metrics else {}
        return self.card(name, "amdgpu", vendor="0x1002", mem_info_vram_total=total, mem_info_vram_used=used, **files)

    def intel(self, name, driver, slot=None):
        self.write("dev/dri/renderD128", "")
        return self.card(name, driver, slot, vendor="0x8086", device="0x56a0", **{"drm/renderD128/dev": "226:128"})

    def opened(self, pid, descriptor, fdinfo, target="/dev/dri/renderD128"):
        self.link(f"proc/{pid}/fd/{descriptor}", target)
        if fdinfo:
            self.write(f"proc/{pid}/fdinfo/{descriptor}", f"pos:\t0\nflags:\t02100002\nmnt_id:\t26\n{fdinfo}")
