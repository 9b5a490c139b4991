"""AWS's On-Demand list prices for Linux in us-east-1, in US dollars.

None was read from AWS's own price list. Instance prices agree with Karpenter's copy of it, and gp3's with a copy of
AWS's documentation. The rest agree with third parties' quotations of the list, most of them undated.
"""

import re
from dataclasses import dataclass

AS_OF = "2026-07-20"  # the date of the copy that the instances' prices agree with
REGION = "us-east-1"
HOURS_A_MONTH = 730


@dataclass(frozen=True)
class Price:
    """A price in dollars for one `unit`."""

    dollars: float
    unit: str


LOAD_BALANCER = Price(0.0225, "hour")
NAT_GATEWAY = Price(0.045, "hour")
PUBLIC_ADDRESS = Price(0.005, "hour")
FIREWALL_ENDPOINT = Price(0.395, "hour")
AMI_BUILDER = Price(0.096, "hour")  # m6i.large
GP3_GIB = Price(0.08, "GiB-month")
GP3_IOPS = Price(0.005, "month")  # each above 3,000
GP3_MIB_PER_SECOND = Price(0.04, "month")  # each above 125
SNAPSHOT_GIB = Price(0.05, "GiB-month")
ALARM = Price(0.10, "alarm-month")
METRIC = Price(0.30, "metric-month")
DASHBOARD = Price(3.00, "dashboard-month")
SECRET = Price(0.40, "secret-month")
LAMBDA_ARM = Price(0.0000133334, "GB-second")
KMS_KEY = Price(1.00, "key-month")
WEB_ACL = Price(5.00, "ACL-month")
WAF_RULE = Price(1.00, "rule-month")
VENDED_LOGS = Price(0.50, "GiB")
S3_GIB = Price(0.023, "GiB-month")
S3_LIST = Price(0.000005, "request")


@dataclass(frozen=True)
class Family:
    """An EC2 instance family. Within one, price, memory and local disk are proportional to the number of vCPUs."""

    per_vcpu_hour: float
    gib_per_vcpu: int
    disk_gb_per_vcpu: int = 0  # instance store
    metal_vcpus: int | None = None  # where the metal type's name has no size
    threads: int = 2  # the vCPUs of one core, of which a host uses one


FAMILIES = {
    "c8i": Family(0.046855, 2),
    "m8i": Family(0.05292, 4),
    "r8i": Family(0.06946, 8),
    "c8id": Family(0.05544, 2, disk_gb_per_vcpu=59),
    "m8id": Family(0.06526, 4, disk_gb_per_vcpu=59),
    "r8id": Family(0.08316, 8, disk_gb_per_vcpu=59),
    "c7i": Family(0.044625, 2),
    "m7i": Family(0.0504, 4),
    "r7i": Family(0.06615, 8),
    "m6id": Family(0.059325, 4, disk_gb_per_vcpu=59, metal_vcpus=128),
    "c6g": Family(0.034, 2, metal_vcpus=64, threads=1),
    "m7g": Family(0.0408, 4, metal_vcpus=64, threads=1),
}
# Hourly prices of the types that cost more than their vCPUs would.
PRICE_OVERRIDES = {
    "c6g.metal": 2.3066,
    "c7i.metal-24xl": 4.7124,
    "m7i.metal-24xl": 5.32224,
    "r7i.metal-24xl": 6.98544,
    "c8i.metal-48xl": 9.89578,
    "r8i.metal-48xl": 14.66995,
    "c8id.metal-48xl": 11.70893,
    "r8id.metal-48xl": 17.56339,
}


def look_up(instance_type: str) -> tuple[Family, int] | None:
    """Return an instance type's family and number of vCPUs, or None if the table lacks it."""
    name, _, size = instance_type.partition(".")
    if (family := FAMILIES.get(name)) is None:
        return None
    multiple = re.fullmatch(r"([1-9]\d?)xlarge|metal-([1-9]\d?)xl", size)
    small = {"large": 2, "xlarge": 4, "metal": family.metal_vcpus}
    vcpus = 4 * int(multiple[1] or multiple[2]) if multiple else small.get(size)
    return (family, vcpus) if vcpus else None
